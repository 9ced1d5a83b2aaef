// A classic script in <head>, so that the saved theme applies before the first paint.

{
  const STORAGE_KEY = "poolwarden.theme";
  const { style } = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const dispatchThemeChange = () => dispatchEvent(new Event("themechange"));

  // localStorage throws if the browser blocks site data. The theme then lasts until a reload.
  const accessStorage = (operation) => {
    try {
      return operation(localStorage);
    } catch {
      return null;
    }
  };

  const toggleTheme = () => {
    const isDark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
    style.colorScheme = isDark ? "light" : "dark";
    accessStorage((storage) => storage.setItem(STORAGE_KEY, style.colorScheme));
    dispatchThemeChange();
  };

  style.colorScheme = accessStorage((storage) => storage.getItem(STORAGE_KEY)) ?? "";
  prefersDark.addEventListener("change", dispatchThemeChange);
  addEventListener("DOMContentLoaded", () => {
    document.getElementById("theme").onclick = toggleTheme;
  });
}
