import { expect, test } from "vitest";
import { connect } from "../src/source";

function fakeModel() {
  const state: Record<string, unknown> = { revision: 0 };
  const handlers: Record<string, (message?: unknown) => void> = {};
  const sent: { id: string }[] = [];
  const model = {
    get: (name: string) => state[name] ?? "null",
    on: (event: string, handler: () => void) => Object.assign(handlers, { [event]: handler }),
    send: (message: { id: string }) => sent.push(message),
  };
  return { state, handlers, sent, source: connect(model as never) };
}

test("a reply waits for the documents that were sent before it", async () => {
  const { state, handlers, sent, source } = fakeModel();
  const seen = source.request("switch", {}).then(() => source.documents.activity.value);
  handlers["msg:custom"]?.({ id: sent[0]?.id, revision: 1 });
  await Promise.resolve();
  Object.assign(state, { revision: 1, activity: '"Optimizing"' });
  handlers["change:revision"]?.();
  expect(await seen).toBe("Optimizing");
});

test("an error rejects, and another view's reply is ignored", async () => {
  const { handlers, sent, source } = fakeModel();
  const asked = source.request("move", {});
  handlers["msg:custom"]?.({ id: "other-0", revision: 0, result: 1 });
  handlers["msg:custom"]?.({ id: sent[0]?.id, revision: 0, error: "no" });
  await expect(asked).rejects.toThrow("no");
});
