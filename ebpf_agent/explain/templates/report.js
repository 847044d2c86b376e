"use strict";
// Lists the events a page at a time. Their text is the agent's, so it goes only into textContent.
const PAGE = 200;
const [AGENT, TONE] = [4, 8]; // from the agent on, a row's fields are indices into the texts
const element = (id) => document.getElementById(id);
const { texts, rows } = JSON.parse(element("data").textContent);
const folded = texts.map((text) => text.toLowerCase());
let found = rows;

function filter() {
  found = element("only").checked ? rows.filter((row) => texts[row[TONE]]) : rows;
  for (const word of element("search").value.toLowerCase().split(/\s+/).filter(Boolean)) {
    const hits = folded.map((text) => text.includes(word));
    found = found.filter((row) => row.some((index, field) => field >= AGENT && hits[index]));
  }
  element("list").replaceChildren();
  showMore();
}

function showMore() {
  const list = element("list");
  for (const [id, ms, pid, times, ...indices] of found.slice(list.rows.length, list.rows.length + PAGE)) {
    const [agent, op, subject, outcome, tone, note] = indices.map((index) => texts[index]);
    const line = list.insertRow();
    line.className = tone;
    const result = times > 1 ? `${outcome} ×${times}` : outcome;
    for (const cell of [id, `${(ms / 1000).toFixed(3)} s`, agent, pid || "", op, subject, result, note]) {
      line.insertCell().textContent = cell;
    }
  }
  element("found").textContent = `${list.rows.length.toLocaleString("en")} of ${found.length.toLocaleString("en")}`;
  element("more").hidden = list.rows.length === found.length;
}

element("search").addEventListener("input", filter);
element("only").addEventListener("change", filter);
element("more").addEventListener("click", showMore);
filter();
