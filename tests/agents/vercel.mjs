// An agent on the Vercel AI SDK, with one shell tool.
import { execSync } from "node:child_process";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const shell = tool({
  inputSchema: z.object({ command: z.string() }),
  execute: async ({ command }) => execSync(command).toString(),
});
generateText({
  model: openai.chat("scripted"),
  prompt: "Do the task.",
  tools: { shell },
  stopWhen: stepCountIs(9),
}).then(({ text }) => console.log(text));
