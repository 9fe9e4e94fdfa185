import { createRequire } from "node:module";

// scripts/lint installs ESLint outside the project, and names the place in NODE_PATH.
export default [createRequire(import.meta.url)("@eslint/js").configs.recommended];
