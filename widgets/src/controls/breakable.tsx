/** Lets a long name wrap between its words. */
export const breakable = (name: string) =>
  name.split(/(?<=[a-z])(?=[A-Z])|(?<=[_.:])/).flatMap((word) => [word, <wbr key={word} />]);
