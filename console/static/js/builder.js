// A copied recipe's revision, learning rate and room for replies are those of its model. When another is chosen, the
// ones that were not edited are emptied, so that they follow the new model.
const OF_THE_MODEL = ["model__revision", "trainer__learning_rate", "prompt__template_options", "prompt__processor_options"];
const CHOOSE_THE_MODEL = ["model_source", "model__id", "model__folder", "model__run"];

document.addEventListener("input", ({ target: { name, form } }) => {
  if (!CHOOSE_THE_MODEL.includes(name)) return;
  // Where brevity is the aim, the limit belongs to the task.
  const names = form.elements.prompt__brevity.checked ? OF_THE_MODEL : [...OF_THE_MODEL, "prompt__max_new_tokens"];
  for (const field of names.map((each) => form.elements[each])) {
    if (field.value === field.defaultValue) field.value = "";
  }
});
