//! The imports of `libfabric/src` run one way; see docs/architecture.md.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// Lowest first. A module imports only from earlier rows.
const ROWS: &[&[&str]] = &[
    &["error", "take"],
    &["sync"],
    &["os"],
    &["ffi"],
    &["provider"],
    &["progress"],
    &["discovery"],
    &["domain"],
    &["address"],
    &["memory"],
    &["engine"],
    &["completion"],
    &["port"],
    &["transfer"],
    &["inbox", "peek", "collective", "multicast"],
    &["endpoint"],
    &["connection"],
    &["job", "extension"],
];

type Module = Vec<String>;

/// The code of each module, without comments and tests.
fn sources() -> BTreeMap<Module, String> {
    fn read(folder: &Path, module: &[String], found: &mut BTreeMap<Module, String>) {
        for path in fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            let name = path.file_stem().unwrap().to_str().unwrap();
            let own = match name {
                "mod" | "lib" => module.to_vec(),
                "tests" | "model" | "fuzz" => continue,
                _ => [module, &[name.to_owned()]].concat(),
            };
            if path.is_dir() {
                read(&path, &own, found);
                continue;
            }
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let lines = code
                .lines()
                .filter(|line| !line.trim_start().starts_with("//"));
            found.insert(own, lines.collect::<Vec<_>>().join("\n"));
        }
    }
    let mut found = BTreeMap::new();
    read(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("libfabric/src"),
        &[],
        &mut found,
    );
    found
}

/// The paths of the tree, such as `a::{b, c::d}`, that `text` begins with, and what follows it.
fn paths(text: &str) -> (Vec<Module>, &str) {
    let text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        let mut all = Vec::new();
        while !rest.trim_start().starts_with('}') {
            let (more, after) = paths(rest);
            all.extend(more);
            rest = after[after.find([',', '}']).unwrap()..].trim_start_matches(',');
        }
        return (all, &rest.trim_start()[1..]);
    }
    let (name, rest) = text.split_at(
        text.find(|c: char| !c.is_alphanumeric() && c != '_')
            .unwrap_or(text.len()),
    );
    let (tails, rest) = rest.strip_prefix("::").map_or((vec![vec![]], rest), paths);
    (
        tails
            .into_iter()
            .map(|tail| [vec![name.to_owned()], tail].concat())
            .collect(),
        rest,
    )
}

/// The module that defines what `path` names, through any re-exports.
fn definer(sources: &BTreeMap<Module, String>, path: &[String]) -> Module {
    let depth = (0..=path.len())
        .rfind(|&depth| sources.contains_key(&path[..depth]))
        .unwrap();
    let module = &path[..depth];
    let exports = sources[module]
        .lines()
        .enumerate()
        .filter(|(_, line)| line.starts_with("pub") && line.contains(" use "));
    let exported = exports.flat_map(|(number, _)| {
        let rest = sources[module].splitn(number + 1, '\n').last().unwrap();
        paths(rest.split_once(" use ").unwrap().1).0
    });
    let mut inner = exported
        .filter(|export| export.last() == path.get(depth))
        .map(|export| [module, &export].concat());
    inner
        .find(|inner| sources.contains_key(&inner[..=depth]))
        .map_or(module.to_vec(), |inner| definer(sources, &inner))
}

/// Each pair of a module and another that it names.
fn imports() -> BTreeSet<(Module, Module)> {
    let sources = sources();
    let mut imports = BTreeSet::new();
    for (module, code) in sources.iter().filter(|(module, _)| !module.is_empty()) {
        let mut rest = &code[..];
        while let Some(start) = ["crate::", "super::"]
            .iter()
            .filter_map(|root| rest.find(root))
            .min()
        {
            let (found, after) = paths(&rest[start..]);
            rest = after;
            for path in found {
                let ups = path.iter().take_while(|name| *name == "super").count();
                let base = if ups == 0 {
                    &[]
                } else {
                    &module[..module.len() - ups]
                };
                imports.insert((
                    module.clone(),
                    definer(&sources, &[base, &path[ups.max(1)..]].concat()),
                ));
            }
        }
    }
    imports.retain(|(from, to)| from != to && !to.is_empty());
    imports
}

#[test]
fn a_module_imports_only_from_the_rows_before_its_own() {
    let row = |module: &Module| {
        let found = ROWS
            .iter()
            .position(|row| row.contains(&module[0].as_str()));
        found.unwrap_or_else(|| panic!("{} is in no row", module[0]))
    };
    let imports = imports();
    assert!(
        imports.len() > 500,
        "only {} imports were found",
        imports.len()
    );
    let upward = imports
        .iter()
        .filter(|(from, to)| from[0] != to[0] && row(to) >= row(from));
    let upward: Vec<_> = upward
        .map(|(from, to)| format!("{} -> {}", from.join("::"), to.join("::")))
        .collect();
    assert_eq!(upward, [""; 0]);
}

/// The entries of one folder, be they files or folders, have an order.
#[test]
fn no_import_is_part_of_a_cycle() {
    let mut edges = BTreeSet::new();
    for (from, to) in imports() {
        let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
        let entry = |module: &Module| module[..module.len().min(shared + 1)].join("::");
        edges.insert((entry(&from), entry(&to)));
    }
    // A slot holds the feature that is called back with the state, and the parts of rxm's guard are
    // one state machine.
    edges.retain(|(from, to)| {
        (&from[..], &to[..]) != ("engine::slot", "engine::feature")
            && !from.starts_with("provider::rxm::")
    });
    // An edge of a cycle has another before it and another after it.
    for _ in 0..edges.len() {
        let (starts, ends): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
        edges.retain(|(from, to)| ends.contains(from) && starts.contains(to));
    }
    assert_eq!(
        edges
            .iter()
            .map(|(from, to)| format!("{from} -> {to}"))
            .collect::<Vec<_>>(),
        [""; 0]
    );
}
