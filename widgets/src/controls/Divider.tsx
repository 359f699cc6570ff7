import type { Signal } from "@preact/signals";

const [LEAST, MOST, KEY_STEP] = [0.1, 0.85, 0.03];

interface DividerProps {
  label: string;
  /** Where the part that it sizes lies: the element just before or after it. */
  sizes: "left" | "right" | "below";
  /** That part's share of their parent. Null leaves it to the style sheet. */
  share: Signal<number | null>;
}

/** A line between two parts, moved by dragging or the arrow keys. A double click puts it back. */
export function Divider({ label, sizes, share }: DividerProps) {
  const isUpright = sizes !== "below";

  function measure(line: Element) {
    const part = sizes === "left" ? line.previousElementSibling : line.nextElementSibling;
    const box = (part as Element).getBoundingClientRect();
    const { width, height } = (line.parentElement as Element).getBoundingClientRect();
    return { box, whole: isUpright ? width : height };
  }

  function set(wanted: number) {
    share.value = Math.min(MOST, Math.max(LEAST, wanted));
  }

  function onPointerMove({ currentTarget, pointerId, clientX, clientY }: PointerEvent) {
    if (!(currentTarget as Element).hasPointerCapture(pointerId)) return;
    const { box, whole } = measure(currentTarget as Element);
    const reach = {
      left: clientX - box.left,
      right: box.right - clientX,
      below: box.bottom - clientY,
    };
    set(reach[sizes] / whole);
  }

  function onKeyDown(event: KeyboardEvent) {
    const keys = isUpright ? ["ArrowLeft", "ArrowRight"] : ["ArrowUp", "ArrowDown"];
    if (!keys.includes(event.key)) return;
    event.preventDefault();
    const grows = (event.key === keys[1]) === (sizes === "left");
    const { box, whole } = measure(event.currentTarget as Element);
    set((isUpright ? box.width : box.height) / whole + (grows ? KEY_STEP : -KEY_STEP));
  }

  return (
    <div
      class="gd-split"
      role="separator"
      aria-label={label}
      aria-orientation={isUpright ? "vertical" : "horizontal"}
      aria-valuenow={share.value === null ? undefined : Math.round(100 * share.value)}
      tabIndex={0}
      onPointerDown={(event) => event.currentTarget.setPointerCapture(event.pointerId)}
      onPointerMove={onPointerMove}
      onKeyDown={onKeyDown}
      onDblClick={() => {
        share.value = null;
      }}
    />
  );
}

/** For the style attribute, as a custom property that is unset until the divider is moved. */
export const asPercent = (share: Signal<number | null>): string | undefined =>
  share.value === null ? undefined : `${100 * share.value}%`;
