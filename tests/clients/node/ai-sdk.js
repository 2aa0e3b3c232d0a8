// A small agent on the Vercel AI SDK. It takes one turn, and keeps its conversation in history.json.
// Usage: node ai-sdk.js PROVIDER PROMPT, with BASE_URL, API_KEY and MODEL in the environment.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, prompt] = process.argv.slice(2);
const { BASE_URL: baseURL, API_KEY: apiKey, MODEL: name } = process.env;
const model = {
  stored: () => createOpenAI({ baseURL, apiKey })(name),
  unstored: () => createOpenAI({ baseURL, apiKey })(name),
  anthropic: () => createAnthropic({ baseURL, apiKey })(name),
  compatible: () => createOpenAICompatible({ name: "segue", baseURL, apiKey, includeUsage: true })(name),
}[provider]();
const providerOptions = provider === "unstored" ? { openai: { store: false } } : {};
const instructions = Array.from({ length: 300 }, (_, n) => `Rule ${n}: read a file before you speak of it.`).join("\n");
const inputSchema = z.object({ path: z.string(), reason: z.string().optional() });
const tools = {
  read: tool({ description: "Reads a file.", inputSchema, execute: ({ path }) => readFileSync(path, "utf8") }),
  look: tool({
    description: "Shows a picture.",
    inputSchema,
    execute: ({ path }) => readFileSync(path, "base64"),
    toModelOutput: ({ output }) => ({
      type: "content",
      value: [{ type: "file", mediaType: "image/png", data: { type: "data", data: output } }],
    }),
  }),
};

async function turn(history) {
  const messages = [...history, { role: "user", content: prompt }];
  const settings = { model, providerOptions, instructions, tools, stopWhen: stepCountIs(4), onError() {} };
  const result = streamText({ ...settings, messages, maxOutputTokens: 32000 });
  for await (const part of result.stream) {
    if (part.type === "error") throw part.error;
  }
  writeFileSync("history.json", JSON.stringify([...messages, ...(await result.responseMessages)]));
  console.log(await result.text);
}

// The SDK leaves compaction to the program that uses it.
async function compacted(history) {
  const messages = [...history, { role: "user", content: "Sum up our conversation." }];
  const { text } = await generateText({ model, providerOptions, instructions, messages });
  return [{ role: "user", content: text }];
}

const history = existsSync("history.json") ? JSON.parse(readFileSync("history.json", "utf8")) : [];
try {
  await turn(history);
} catch (error) {
  if (!/maximum context length/.test(error.message)) throw error;
  await turn(await compacted(history));
}
