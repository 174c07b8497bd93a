// Puts text on the page. Whatever a user, the server or the model says enters through textContent alone.
"use strict";
const $ = id => document.getElementById(id);

function append(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// Writing the same text again would drop a selection, and make a screen reader repeat it.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function counted(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}
