// As stock.py, for Vercel's `ai`.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const model = { openai, chat: openai.chat, anthropic }[process.argv[2]]("default");
const get_weather = tool({
  description: "Get the weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => `Rain in ${city}`,
});
const output = Output.object({ schema: z.object({ city: z.string(), population: z.number() }) });

const chat = await generateText({ model, prompt: "Say hello." });
const pieces = [];
for await (const piece of streamText({ model, prompt: "Say hello." }).textStream) pieces.push(piece);
const agent = { model, tools: { get_weather }, stopWhen: stepCountIs(3) };
const loop = streamText({ ...agent, prompt: "Weather in Oslo?" });
const typed = await generateText({ model, output, prompt: "Name a city and its population." });
console.log(JSON.stringify([chat.text, pieces, await loop.text, typed.output]));
