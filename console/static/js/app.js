import "./charts.js";
import "./controls.js";
import "./keys.js";
import "./live.js";
import "./morph.js";
import "./picks.js";
