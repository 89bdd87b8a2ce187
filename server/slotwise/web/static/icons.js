// The page's icons: strokes on a square of 24.

const SVG = "http://www.w3.org/2000/svg";
const PATHS = {
  chats: "M4 5h16v14H4zM9.5 5v14",
  live: "M3 12h4l3-7 4 14 3-7h4",
  new: "M12 5v14M5 12h14",
  settings: "M4 7h9M17 7h3M4 17h3M11 17h9M13 7a2 2 0 1 0 4 0 2 2 0 1 0-4 0M7 17a2 2 0 1 0 4 0 2 2 0 1 0-4 0",
  attach: "M8 9v7a4 4 0 0 0 8 0V6.5a2.5 2.5 0 0 0-5 0V16",
  file: "M6 3h8l4 4v14H6zM14 3v4h4M9 12h6M9 16h6",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  done: "m5 13 5 5 9-11",
  edit: "m4 20 1-5L16 4l4 4L9 19zM14 6l4 4",
  retry: "M19.5 14a8 8 0 1 1-1-6.5M19.5 3.5V8H15",
  delete: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  export: "M12 4v11m-4-4 4 4 4-4M5 20h14",
  previous: "m14 7-5 5 5 5",
  next: "m10 7 5 5-5 5",
  close: "m7 7 10 10M17 7 7 17",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS(SVG, tag));
  path.setAttribute("d", PATHS[name]);
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("class", "glyph");
  svg.ariaHidden = true;
  svg.append(path);
  return svg;
}
