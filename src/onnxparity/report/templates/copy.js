// Gives each command and each piece of code a button that copies it.
"use strict";

for (const block of document.querySelectorAll(".copyable")) {
  const code = block.querySelector("pre"), button = document.createElement("button");
  button.textContent = "Copy";
  button.onclick = async () => {
    getSelection().selectAllChildren(code); // which is all that can be done where a viewer bars the clipboard
    button.textContent = await navigator.clipboard?.writeText(code.textContent).then(() => "Copied", () => null) ?? "Selected";
  };
  block.append(button);
}
