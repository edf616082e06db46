// A scripted model for the OpenAI Agents SDK: it runs SCRIPT, then answers with the result.
import { setDefaultModelProvider, setTracingDisabled } from "@openai/agents";
import {
  ScriptedModel,
  assistantMessage,
  functionCall,
  modelResponder,
} from "@openai/agents/testing";

const model = new ScriptedModel([
  [functionCall("exec_command", { cmd: process.env.SCRIPT }, { callId: "call" })],
  modelResponder(({ request }) => [assistantMessage(JSON.stringify(request.input.at(-1).output))]),
]);

setTracingDisabled(true);
setDefaultModelProvider({ getModel: () => model });
