import { useSignal } from "@preact/signals";
import { useEffect, useRef } from "preact/hooks";
import { IconButton } from "../controls/IconButton";
import { KERNEL_GONE } from "../source";
import type { Props } from "../store";

/** What holds for the whole session, under the header. */
export function Notices({ store }: Props) {
  const dismissed = useSignal<string[]>([]);
  const caveat = store.docs.partitions.value?.caveat;
  const notices = [...(store.docs.state.value?.notices ?? []), ...(caveat ? [caveat] : [])];
  const ended = store.docs.status.value?.closed
    ? "This session is closed. Run its cell again to go on."
    : store.isGone.value && KERNEL_GONE;
  return (
    <div class="gd-notices gd-scroll">
      {ended && <p class="gd-banner warning">{ended}</p>}
      {notices
        .filter((notice) => !dismissed.value.includes(notice))
        .map((notice) => (
          <p key={notice} class="gd-banner warning">
            {notice}
            <IconButton
              icon="close"
              label="Hide this notice"
              onClick={() => {
                dismissed.value = [...dismissed.value, notice];
              }}
            />
          </p>
        ))}
    </div>
  );
}

/** Why the last request failed. It floats, so that nothing else moves. */
export function Problem({ store }: Props) {
  const banner = useRef<HTMLParagraphElement>(null);
  const problem = store.problem.value;
  useEffect(() => {
    if (problem) banner.current?.scrollIntoView({ block: "nearest" });
  }, [problem]);
  return problem ? (
    <p ref={banner} class="gd-banner gd-problem" role="alert">
      {problem}
      <IconButton
        icon="close"
        label="Dismiss"
        onClick={() => {
          store.problem.value = "";
        }}
      />
    </p>
  ) : null;
}
