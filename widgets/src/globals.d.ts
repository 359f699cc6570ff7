/** The layout worker's source, put in by build.mjs. */
declare const LAYOUT_WORKER: string;
declare module "*.css";
