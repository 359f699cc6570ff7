import type { ComponentChildren } from "preact";

interface SuggestionsProps {
  offers: readonly string[];
  onPick(offer: string): void;
  /** The box that they are for. */
  children: ComponentChildren;
}

/** A text box with an arrow that lists likely entries. A datalist would hide all but those typed. */
export function Suggestions({ offers, onPick, children }: SuggestionsProps) {
  return (
    <span class="gd-suggestions">
      {children}
      {offers.length > 0 && (
        <select
          aria-label="Suggestions"
          value=""
          onChange={({ currentTarget }) => {
            onPick(currentTarget.value);
            currentTarget.value = "";
          }}
        >
          <option value="" hidden />
          {offers.map((offer) => (
            <option key={offer}>{offer}</option>
          ))}
        </select>
      )}
    </span>
  );
}
