//! Prints each public signature in rustdoc's pages: `list-api FOLDER CRATE...`. `scripts/api` runs
//! it.

use std::{collections::BTreeSet, fs, io, path::Path};

/// The text of some HTML, on one line.
fn text(html: &str) -> String {
    let spaced = html.replace("<div class=\"where\">", " ");
    let plain: String = spaced
        .split('<')
        .map(|part| part.split_once('>').map_or(part, |(_, rest)| rest))
        .collect();
    let entities = [
        ("&lt;", "<"),
        ("&gt;", ">"),
        ("&#39;", "'"),
        ("&quot;", "\""),
        ("ⓘ", ""),
        ("&amp;", "&"),
    ];
    let plain = entities
        .into_iter()
        .fold(plain, |plain, (entity, character)| {
            plain.replace(entity, character)
        });
    let line = plain.split_whitespace().collect::<Vec<_>>().join(" ");
    line.replace("( ", "(")
        .replace(", )", ")")
        .trim_end_matches(',')
        .to_owned()
}

fn signatures(item: &str, page: &str, lines: &mut BTreeSet<String>) {
    let page = page
        .split("id=\"blanket-implementations\"")
        .next()
        .unwrap_or(page);
    let (own, automatic) = page
        .split_once("id=\"synthetic-implementations\"")
        .unwrap_or((page, ""));
    // What `Deref` lends is another type's.
    let own = match (
        own.split_once("id=\"deref-methods"),
        own.split_once("id=\"trait-implementations\""),
    ) {
        (Some((before, _)), Some((_, after))) => &[before, after].concat(),
        _ => own,
    };
    let headers = |html: &str| -> Vec<String> {
        html.split("class=\"code-header\">")
            .skip(1)
            .filter_map(|rest| rest.split("</h").next())
            .map(text)
            .collect()
    };
    let declaration = own
        .split_once("item-decl\">")
        .and_then(|(_, rest)| rest.split("</pre>").next());
    // Variants and a trait's items are listed below the declaration too; fields are not.
    lines.extend(
        declaration
            .map(text)
            .map(|whole| match whole.split_once(" {") {
                Some((head, _)) if !head.contains("struct ") => format!("{item}: {head}"),
                _ => format!("{item}: {whole}"),
            }),
    );
    let mut is_in_trait_impl = false;
    for header in headers(own) {
        let is_impl = header.starts_with("impl");
        is_in_trait_impl = if is_impl {
            header.contains(" for ")
        } else {
            is_in_trait_impl
        };
        if is_impl || !is_in_trait_impl || header.starts_with("type Output") {
            lines.insert(format!("{item}: {header}"));
        }
    }
    // Their conditions name private types. Where the threading mode decides, rustdoc wrongly says
    // never, and tests/efa/threads.rs holds the promise.
    let is_listed = |header: &&String| {
        ["Send for", "Sync for"]
            .iter()
            .any(|text| header.contains(text))
    };
    for header in headers(automatic)
        .iter()
        .filter(is_listed)
        .filter(|header| !header.contains("M = Shared"))
    {
        lines.insert(format!(
            "{item}: {}",
            header.split(" where").next().unwrap_or_default()
        ));
    }
}

fn walk(folder: &Path, module: &str, lines: &mut BTreeSet<String>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if path.is_dir() {
            walk(&path, &format!("{module}::{name}"), lines)?;
        } else if let [_kind, item, "html"] = name.split('.').collect::<Vec<_>>()[..] {
            signatures(
                &format!("{module}::{item}"),
                &fs::read_to_string(&path)?,
                lines,
            );
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let (arguments, mut lines): (Vec<String>, _) =
        (std::env::args().skip(1).collect(), BTreeSet::new());
    let (folder, crates) = arguments
        .split_first()
        .expect("usage: list-api FOLDER CRATE...");
    crates
        .iter()
        .try_for_each(|name| walk(&Path::new(folder).join(name), name, &mut lines))?;
    for line in lines.iter() {
        println!("{line}");
    }
    Ok(())
}
