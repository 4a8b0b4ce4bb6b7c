// The search reads a leading dash as "without", so a flag such as --force would find nothing.
document.querySelector(".md-search__input").addEventListener("input", ({ target }) => {
  if (/^--\w/.test(target.value)) target.value = target.value.slice(2);
});
