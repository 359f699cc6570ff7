const ICONS = {
  up: "M4,10l4,-4l4,4",
  down: "M4,6l4,4l4,-4",
  plus: "M3,8h10M8,3v10",
  minus: "M3,8h10",
  close: "M4,4l8,8M12,4l-8,8",
  fit: "M2,5V2h3M11,2h3v3M14,11v3h-3M5,14H2v-3M6,6h4v4h-4z",
  fold: "M4.5,2.5L8,6l3.5,-3.5M4.5,13.5L8,10l3.5,3.5",
  expand: "M9.5,2.5h4v4M6.5,13.5h-4v-4M13.5,2.5L9.5,6.5M2.5,13.5l4,-4",
  widen: "M2,8h12M5,5L2,8l3,3M11,5l3,3l-3,3",
  split: "M2,3h12v10H2zM8,3v10",
  start: "M3.5,3v10M12.5,3.5L6.5,8l6,4.5z",
  back: "M10,3.5L5.5,8l4.5,4.5",
  step: "M6,3.5L10.5,8L6,12.5",
  resume: "M4.5,3L13,8l-8.5,5z",
  over: "M2.5,9a5.5,5.5 0 0 1 10.5,-1.5M13.5,4v4h-4M8,12v0.5",
  into: "M8,2v7M5,6.5l3,3l3,-3M8,13v0.5",
  out: "M8,9.5v-7M5,5l3,-3l3,3M8,13v0.5",
};

interface IconButtonProps {
  icon: keyof typeof ICONS;
  label: string;
  hint?: string;
  disabled?: boolean;
  pressed?: boolean;
  onClick(): void;
}

export const IconButton = ({ icon, label, hint, disabled, pressed, onClick }: IconButtonProps) => (
  <button
    type="button"
    class="gd-icon"
    aria-label={label}
    aria-pressed={pressed}
    title={hint ? `${label} (${hint})` : label}
    disabled={disabled}
    onClick={onClick}
  >
    <svg viewBox="0 0 16 16" aria-hidden="true">
      <path d={ICONS[icon]} />
    </svg>
  </button>
);
