import type { Signal } from "@preact/signals";
import { IconButton } from "../controls/IconButton";
import { Live } from "../controls/Live";
import type { Props } from "../store";
import { Settings } from "./Settings";
import { Share } from "./Share";

interface HeaderProps extends Props {
  showsPasses: boolean;
  passesWanted: Signal<boolean | null>;
  onFullScreen(): void;
}

export function Header({ store, showsPasses, passesWanted, onFullScreen }: HeaderProps) {
  const state = store.docs.state.value;
  return (
    <header class="gd-header">
      {!state?.isPair && (
        <button
          type="button"
          aria-pressed={showsPasses}
          onClick={() => {
            passesWanted.value = !showsPasses;
          }}
        >
          Passes
        </button>
      )}
      <h2 title={state?.title}>{state?.title}</h2>
      <Live store={store}>
        <Settings store={store} />
      </Live>
      <div class="gd-actions">
        <IconButton icon="expand" label="Full screen" onClick={onFullScreen} />
        {store.needs.value !== "kernel" && <Share store={store} />}
      </div>
    </header>
  );
}
