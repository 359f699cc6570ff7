import { expect, test } from "vitest";
import { distinctTail, element, exact, figure } from "../src/format";

test("an integer is never rounded", () => {
  expect(element(1234567890, "int64", 2)).toBe("1234567890");
  expect(element("9007199254740993", "int64")).toBe("9007199254740993");
  expect(element(true, "bool")).toBe("true");
});

test("a rounded float shows no digit that it does not have", () => {
  expect([6, 3].map((digits) => element(1236.25, "float32", digits))).toEqual(["1236.25", "1236"]);
  expect(figure(1236.25)).toBe("1236");
  expect(element(Math.fround(-3.4028235e38), "float32")).toBe("-3.403e+38");
});

test("a float in full reads back as the same number of its type", () => {
  expect(exact(Math.fround(0.1), "float32")).toBe("0.1");
  expect(exact(0.1 + 0.2, "float64")).toBe("0.30000000000000004");
  expect([exact(-0, "float32"), exact("-inf", "float32")]).toEqual(["-0", "-Inf"]);
  for (let power = -44; power < 38; power++) {
    const n = Math.fround(Math.PI * 10 ** power);
    expect(Math.fround(Number(exact(n, "float32")))).toBe(n);
  }
});

test("names are shortened only as far as they still differ", () => {
  const names = ["/a/query/MatMul", "/a/key/MatMul", "/a/Add", "/b/Mul", "Mul"];
  const tails = names.map((name) => distinctTail(name, names));
  expect(tails).toEqual(["query/MatMul", "key/MatMul", "Add", "b/Mul", "Mul"]);
});
