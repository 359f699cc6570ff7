import { Live } from "../controls/Live";
import { entry, type Selection } from "../documents";
import { bytes } from "../format";
import type { Props } from "../store";
import { Chips } from "./Chips";

/** A node's part in a training step, and the switch for its activation. */
export function Training({ store, selection: { side, name } }: Props & { selection: Selection }) {
  const training = store.docs[side].value?.training;
  if (!training) return null;
  const sourcesOf = (links: Record<string, string>) =>
    Object.keys(links).filter((other) => links[other] === name);
  const [kept, stop] = [entry(training.kept, name), entry(training.stops, name)];
  const repeated = entry(training.repeats, name);
  const links: [string, (string | undefined)[]][] = [
    ["Part of the gradient of:", [entry(training.differentiates, name)]],
    ["Repeated as:", sourcesOf(training.repeats)],
    ["Its backward pass:", sourcesOf(training.differentiates)],
  ];
  const plan = store.docs.recompute.value;
  const occurrence = plan?.options
    .flatMap((option) => (plan.canPick ? option.occurrences : []))
    .find(({ node }) => node === (repeated ?? name));
  return (
    <section>
      {stop && <p class="gd-banner warning">The gradient stops here: {stop}.</p>}
      {entry(training.frozen, name) && <p>No gradient for {training.frozen[name]}.</p>}
      {(kept !== undefined || occurrence) && (
        <p>
          {kept !== undefined && `Keeps ${bytes(kept)} for the backward pass. `}
          {occurrence?.enabled && kept === undefined && "Made again in the backward pass. "}
          {occurrence && (
            <Live store={store} withoutModel>
              <button
                type="button"
                class="gd-link"
                onClick={() => {
                  const how = occurrence.enabled ? "disable" : "enable";
                  store.ask("plan", { how, id: occurrence.name });
                }}
              >
                {occurrence.enabled ? "Keep it instead" : "Recompute it"}
              </button>
            </Live>
          )}
        </p>
      )}
      {links.map(([title, found]) => {
        const names = found.filter((other) => other !== undefined);
        return (
          names.length > 0 && (
            <div key={title}>
              <p>{title}</p>
              <Chips store={store} side={side} names={names} />
            </div>
          )
        );
      })}
    </section>
  );
}
