import { count, counted } from "../format";
import type { BreakDoc, FrameDoc, GuardDoc } from "../protocol";
import type { Props } from "../store";

const place = (source: FrameDoc | null) => source && `${source.short}:${source.line}`;

const BreakRow = ({ store, found }: Props & { found: BreakDoc }) => (
  <li>
    <button
      type="button"
      class="gd-link plain"
      title="Show it in the graph"
      onClick={() => store.selectIn("exported", found.node)}
    >
      <span class="gd-key break" />
      {found.source?.code ? <code>{found.source.code}</code> : found.node}{" "}
      <span class="gd-muted">{place(found.source)}</span>
    </button>
    <p>
      {found.reason}
      {found.skipsFrame && <strong> The whole function runs uncompiled.</strong>}
    </p>
    {found.hints.length > 0 && (
      <details class="gd-hints">
        <summary>What Dynamo suggests</summary>
        {found.hints.map((hint) => (
          <p key={hint} class="gd-muted">
            {hint}
          </p>
        ))}
      </details>
    )}
  </li>
);

const GuardRow = ({ group }: { group: GuardDoc }) => (
  <li>
    <details>
      <summary title={group.text}>
        <span class="gd-times">{count(group.count)}×</span> {group.text || group.kind}
      </summary>
      <p class="gd-muted">
        {group.kind}
        {group.source && `, first from ${place(group.source)}`}
      </p>
      {group.details.length > 1 && <pre class="gd-code">{group.details.join("\n")}</pre>}
    </details>
  </li>
);

/** Where Dynamo ends a graph, and what makes it compile again. */
export function DynamoPanel({ store }: Props) {
  const tracing = store.docs.state.value?.tracing;
  if (!tracing) {
    return (
      <div>
        <p class="gd-muted">Breaks and guards are torch.compile's. Choose the target compile.</p>
      </div>
    );
  }
  const { breaks, guards } = tracing;
  const total = guards.reduce((sum, group) => sum + group.count, 0);
  return (
    <div class="gd-dynamo">
      <section>
        <p>
          <strong>{counted(breaks.length, "graph break")}</strong>{" "}
          {breaks.length > 0 && <span class="gd-muted">Nothing is fused across one.</span>}
        </p>
        <ul aria-label="Graph breaks">
          {breaks.map((found, at) => (
            <BreakRow key={at} store={store} found={found} />
          ))}
        </ul>
      </section>
      <section>
        <p>
          <strong>{counted(total, "guard")}</strong>{" "}
          <span class="gd-muted">When one fails, the model is compiled again.</span>
        </p>
        <ul aria-label="Guards">
          {guards.map((group, at) => (
            <GuardRow key={at} group={group} />
          ))}
        </ul>
      </section>
    </div>
  );
}
