// A scripted model for the AI SDK: it makes each call of SCRIPTS, then answers with their results.
import { MockLanguageModelV3 } from "ai/test";

const steps = JSON.parse(process.env.SCRIPTS);
let calls = 0;

async function doGenerate({ prompt }) {
  const results = prompt.filter(({ role }) => role === "tool").flatMap(({ content }) => content);
  const content = steps.shift()?.map((script) => ({
    type: "tool-call",
    toolCallId: `call-${calls++}`,
    toolName: "bash",
    input: JSON.stringify({ script }),
  }));
  return {
    content: content ?? [
      { type: "text", text: JSON.stringify(results.map(({ output }) => output.value)) },
    ],
    finishReason: { unified: content ? "tool-calls" : "stop" },
    usage: { inputTokens: {}, outputTokens: {} },
    warnings: [],
  };
}

globalThis.AI_SDK_DEFAULT_PROVIDER = {
  languageModel: () => new MockLanguageModelV3({ doGenerate }),
};
