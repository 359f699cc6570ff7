import { useLayoutEffect, useRef } from "preact/hooks";
import type { Size } from "../panes/camera";

/** A ref whose element reports its size, at first and whenever that changes. */
export function useSize<Target extends Element>(onSize: (size: Size) => void) {
  const element = useRef<Target>(null);
  const listener = useRef(onSize);
  listener.current = onSize;
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([seen]) => {
      const { width = 0, height = 0 } = seen?.contentRect ?? {};
      if (width) listener.current({ width, height }); // a hidden notebook tab has no size
    });
    if (element.current) observer.observe(element.current);
    return () => observer.disconnect();
  }, []);
  return element;
}
