// The records of nodes.json, and ways to find one. A node is identified by its index (`place`), since names may repeat.

export class Nodes {
  constructor(records, report) {
    this.records = records;
    this.byName = Map.groupBy(records.keys(), (place) => records[place].name);
    this.readers = records.map(() => []);
    records.forEach((record, place) => record.reads.forEach((read) => this.readers[read].push(place)));
    const errors = report.diagnostics.filter((found) => found.severity === "error");
    this.faults = new Set(errors.flatMap((found) => this.placesOf(found)));
    this.unit = report.cost?.unit;
    this.costs = Map.groupBy(report.cost?.nodes ?? [], (node) => this.placesOf(node)[0]);
    this.layers = new Map(report.layers.map((layer) => [this.placesOf(layer)[0], layer]));
  }

  // Finds the nodes that a diagnostic or a layer names. A node in a function or a subgraph maps to its parent node.
  placesOf({ node, op }) {
    let name = node ?? "";
    while (name && !this.byName.has(name)) name = name.slice(0, Math.max(name.lastIndexOf("/"), 0));
    const named = (name && this.byName.get(name)) || [];
    const alike = named.filter((place) => this.records[place].op === op);
    return alike.length > 0 ? alike : named.slice(0, 1);
  }

  // Finds nodes by name or operator. Exact name matches come first.
  search(text) {
    const wanted = text.trim().toLowerCase();
    const matches = (place) => `${this.records[place].name} ${this.records[place].op}`.toLowerCase().includes(wanted);
    return wanted ? [...new Set([...(this.byName.get(text) ?? []), ...[...this.records.keys()].filter(matches)])] : [];
  }

  around(centre, most) {
    if (this.records.length <= most) return [...this.records.keys()];
    const found = new Set([centre]);
    for (const place of found) {
      for (const next of [...this.records[place].reads, ...this.readers[place]]) {
        if (found.size < most) found.add(next);
      }
    }
    return [...found].sort((a, b) => a - b);
  }
}

export const ending = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

// Shortens names to distinct labels of at most `most` characters. If the endings are equal, it shows the parts that differ.
export function shortNames(names, most) {
  const labels = names.map((name) => ending(name, most));
  const alikeGroups = () => [...Map.groupBy(names.keys(), (place) => labels[place]).values()].filter((group) => group.length > 1);
  const paths = names.map((name) => name.split("/"));
  const shown = names.map(() => new Set());
  const showOwnParts = (group) => {
    const isShared = (part) => group.every((place) => paths[place].includes(part));
    for (const place of group) {
      const own = paths[place].filter((part) => shown[place].has(part) || !isShared(part));
      shown[place] = new Set(own);
      if (own.length) labels[place] = ending(`…${own.join("…")}…`, most);
    }
  };
  alikeGroups().forEach(showOwnParts);
  // Names from two groups can be alike now.
  alikeGroups().forEach(showOwnParts);
  for (const group of alikeGroups()) {
    group.forEach((place, number) => {
      labels[place] = ending(`${labels[place]} (${number + 1})`, most);
    });
  }
  return labels;
}
