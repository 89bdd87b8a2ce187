// Swagger UI on the server's OpenAPI document, with the key that the chat page uses.

import { getJson } from "./api.js";
import { apiKey } from "./key.js";

const dark = matchMedia("(prefers-color-scheme: dark)");
const follow = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
dark.addEventListener("change", follow);
follow();

const viewer = SwaggerUIBundle({
  spec: await getJson("openapi.json"),
  dom_id: "#viewer",
  validatorUrl: null, // a service on the internet
  defaultModelsExpandDepth: 0,
  onComplete: () => apiKey() && viewer.preauthorizeApiKey("key", apiKey()),
});
