interface ChoiceProps<Option extends string> {
  label: string;
  options: readonly Option[];
  value: Option;
  text?(option: Option): string;
  onChoose(option: Option): void;
}

/** A few options side by side, of which one is on. */
export function Choice<Option extends string>({
  label,
  options,
  value,
  text,
  onChoose,
}: ChoiceProps<Option>) {
  return (
    <div class="gd-choice" role="group" aria-label={label}>
      {options.map((option) => (
        <button
          key={option}
          type="button"
          aria-pressed={option === value}
          onClick={() => onChoose(option)}
        >
          {text?.(option) ?? option}
        </button>
      ))}
    </div>
  );
}
