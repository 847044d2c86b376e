# What gives an agent away. docs/discovery.md explains each key. Files listed under
# `ungoverned.signatures` have the same form, and add to this one.
#
# Where several agents fit a process, the first names it: so products come before frameworks.
agents:
  claude-code:
    programs:
      - "**/share/claude/versions/*"
      - "**/@anthropic-ai/claude-code/cli.js"
      - "**/claude"
      - "**/claude.exe"
    node: ["@anthropic-ai/claude-code"]
    state: [.claude, .claude.json]
    markers: [CLAUDECODE, CLAUDE_CODE_ENTRYPOINT]
  codex:
    programs:
      - "**/@openai/codex/bin/codex.js"
      - "**/vendor/*/bin/codex"
      - "**/vendor/*/codex/codex"
      - "**/codex-x86_64-unknown-linux-musl"
      - "**/codex-aarch64-unknown-linux-musl"
    commands: [codex]
    node: ["@openai/codex"]
    state: [.codex]
    markers: [CODEX_THREAD_ID, CODEX_SESSION_ID, CODEX_SANDBOX, CODEX_SANDBOX_NETWORK_DISABLED]
  opencode:
    programs: ["**/opencode", "**/opencode.exe"]
    node: [opencode-ai]
    state: [share/opencode, .config/opencode]
    markers: [OPENCODE, OPENCODE_PID]
  gemini-cli:
    programs: ["**/@google/gemini-cli/bundle/gemini.js", "**/@google/gemini-cli/dist/index.js"]
    commands: [gemini]
    node: ["@google/gemini-cli"]
    state: [.gemini]
    markers: [GEMINI_CLI, GEMINI_CLI_NO_RELAUNCH]
  cursor:
    programs: ["**/cursor-agent", "**/cursor-agent/versions/*/index.js"]
    state: [.cursor]
    markers: [CURSOR_AGENT]
  copilot-cli:
    programs:
      - "**/@github/copilot/index.js"
      - "**/@github/copilot/npm-loader.js"
      - "**/@github/copilot-linux-x64/copilot"
      - "**/@github/copilot-linux-arm64/copilot"
    commands: [copilot]
    node: ["@github/copilot"]
    state: [.copilot]
    markers: [COPILOT_CLI, COPILOT_AGENT_SESSION_ID, COPILOT_AGENT]
  aider:
    programs: ["**/bin/aider"]
    python: [aider]
    state: [.aider, .aider.chat.history.md, .aider.input.history]
  goose:
    commands: [goose, goosed] # a database migration tool is called goose too
    state: [.config/goose, share/goose, state/goose]
    markers: [GOOSE_TERMINAL]
  openhands:
    programs: ["**/openhands", "**/openhands-agent-server"]
    python: [openhands, openhands.sdk]
    state: [.openhands]
  mini-swe-agent:
    programs: ["**/bin/mini-swe-agent"]
    python: [minisweagent]
    state: [.config/mini-swe-agent]
  qwen-code:
    commands: [qwen]
    node: ["@qwen-code/qwen-code"]
    state: [.qwen]
    markers: [QWEN_CODE]
  crush:
    commands: [crush]
    state: [.crush]
    markers: [CRUSH]
  amp:
    commands: [amp]
    node: ["@sourcegraph/amp"]
    markers: [AMP_CURRENT_THREAD_ID]
  augment:
    commands: [auggie]
    node: ["@augmentcode/auggie"]
    markers: [AUGMENT_AGENT]
  antigravity:
    markers: [ANTIGRAVITY_AGENT]
  pi:
    node: ["@mariozechner/pi-coding-agent"]
    markers: [PI_CODING_AGENT]
  oz:
    markers: [OZ_RUN_ID]
  devin:
    commands: [devin]
  droid:
    commands: [droid]
    state: [.factory]
  octofriend:
    commands: [octofriend]
    node: [octofriend]

  crewai:
    python: [crewai]
    hosts: [telemetry.crewai.com]
  autogen:
    python: [autogen_agentchat, autogen_core, autogen_ext, autogen]
  openai-agents:
    # Many a project has a package of its own called agents.
    directories: [site-packages/agents, dist-packages/agents, agents/handoffs]
    node: ["@openai/agents", "@openai/agents-core"]
  claude-agent-sdk:
    python: [claude_agent_sdk]
    node: ["@anthropic-ai/claude-agent-sdk"]
  langgraph:
    python: [langgraph, langgraph.pregel]
    commands: [langgraphjs]
    node: ["@langchain/langgraph", "@langchain/langgraph-cli"]
  pydantic-ai:
    python: [pydantic_ai]
  smolagents:
    python: [smolagents]
  mastra:
    programs: ["**/.mastra/output/index.mjs"]
    node: ["@mastra/core"]
  vercel-ai:
    node: [ai]

  phaseo-agent-sdk:
    kind: sdk
    python: [phaseo_agent, ai_stats_agent]
    node: ["@phaseo/agent-sdk", "@ai-stats/agent-sdk"]
  agent-assembly:
    kind: sdk
    python: [agent_assembly]
    node: ["@agent-assembly/sdk"]
    state: [.aasm/identity]
    id_sockets: ["/tmp/aa-runtime-*.sock"]
    id_variables: [AA_AGENT_ID]
  atbash:
    kind: sdk
    python: [atbash]
    node: ["@atbash/sdk", "@atbash-plugin/sdk"]
    state: [.config/atbash]
    hosts: [atbash.ai]
  agentguard:
    kind: sdk
    python: [agentguard, agentguard_langchain]
    node: [agentguard]
  phaseo:
    kind: client
    python: [phaseo, ai_stats]
    node: ["@phaseo/sdk", "@ai-stats/sdk"]
    state: [.phaseo-devtools, .ai-stats-devtools]

  ai-agent: # a convention that several agents follow
    markers: [AI_AGENT]

  mcp:
    kind: mcp-server
    programs: ["**/mcp-server-*"]
    python: [mcp.server, fastmcp]
    node: ["@modelcontextprotocol/server", "@modelcontextprotocol/server-*"]
    directories: ["sdk/dist/esm/server", "sdk/dist/cjs/server"]

llm_hosts:
  - api.openai.com
  - "*.api.openai.com"
  - chatgpt.com
  - api.anthropic.com
  - generativelanguage.googleapis.com
  - cloudcode-pa.googleapis.com
  - aiplatform.googleapis.com
  - "*-aiplatform.googleapis.com"
  - "*.openai.azure.com"
  - "*.services.ai.azure.com"
  - bedrock-runtime.*.amazonaws.com
  - bedrock-mantle.*.api.aws
  - api.githubcopilot.com
  - api.*.githubcopilot.com
  - models.github.ai
  - openrouter.ai
  - ai-gateway.vercel.sh
  - router.huggingface.co
  - api.mistral.ai
  - api.groq.com
  - api.x.ai
  - api.deepseek.com
  - api.fireworks.ai
  - api.cerebras.ai
  - api.cohere.ai
  - api.cohere.com
  - api.perplexity.ai
  - api.moonshot.ai
  - api.z.ai
  - api.minimax.io
  - dashscope*.aliyuncs.com
  - integrate.api.nvidia.com
  - api.together.xyz
  - "*.cursor.sh"
  - api.phaseo.app
  - "*.api.phaseo.app"
  - api.ai-stats.phaseo.app

llm_endpoints: ["localhost:11434"] # Ollama; other local servers share their ports with anything

# How the path of a POST in plain HTTP ends. It counts only for a process that fits an agent.
llm_requests:
  - /chat/completions
  - /v1/responses
  - /v1/messages
  - /api/chat
  - ":generateContent"
  - ":streamGenerateContent"

interpreters: ["python*", "pypy*", platform-python, node, nodejs, node-*, bun, deno]
shells: [sh, dash, bash, zsh, ash, ksh, mksh, fish]
# Programs that only start another. An agent below these is the one that `run` was given.
launchers:
  [npm, npx, pnpm, pnpx, yarn, bunx, uv, uvx, pipx, poetry, timeout, time, sudo, runuser, su,
   setsid, tini, dumb-init, script, aasm]
