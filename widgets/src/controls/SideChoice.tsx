import { SIDES } from "../documents";
import type { Props } from "../store";
import { Choice } from "./Choice";

/** Which of the two graphs the Run and Memory panels work on. */
export const SideChoice = ({ store, label }: Props & { label: string }) => (
  <Choice
    label={label}
    options={SIDES}
    value={store.side.value}
    text={store.sideName}
    onChoose={(chosen) => {
      store.side.value = chosen;
    }}
  />
);
