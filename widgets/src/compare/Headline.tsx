import type { BlameDoc, CompareDoc } from "../protocol";

interface HeadlineProps {
  told: CompareDoc | BlameDoc;
  isOk: boolean;
  /** Leave out what another headline beside it says already. */
  isShort?: boolean;
}

/** Green only if everything was checked, and nothing is amiss. */
export function Headline({ told, isOk, isShort }: HeadlineProps) {
  const caveats = [...told.warnings, ...told.skipped.map((sentence) => `Skipped: ${sentence}`)];
  const colour = !isOk ? "bad" : caveats.length ? "unsure" : "good";
  return (
    <div class="gd-headline">
      <p>
        <span class={`gd-verdict ${colour}`}>{told.finding}</span>{" "}
        {!isShort && <span class="gd-muted">{told.basis}</span>}
      </p>
      {!isShort &&
        caveats.map((sentence) => (
          <p key={sentence} class="gd-caveat">
            {sentence}
          </p>
        ))}
    </div>
  );
}
