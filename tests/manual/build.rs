//! Lists the pages, so that none can be left out, and sets the doctests' run path.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    if let Ok(run_path) = env::var("DEP_FABRIC_LINK_ARG") {
        println!("cargo::rustc-link-arg={run_path}");
    }
    println!("cargo::rerun-if-changed=../../docs");
    let root = Path::new("../..").canonicalize()?;
    let mut pages = vec![root.join("README.md")];
    for entry in fs::read_dir(root.join("docs"))? {
        pages.extend(
            Some(entry?.path())
                .filter(|path| path.extension().is_some_and(|ending| ending == "md")),
        );
    }
    let mut source = String::new();
    for page in pages {
        let name = page
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase()
            .replace('-', "_");
        source +=
            &format!("#[cfg(doctest)]\n#[doc = include_str!({page:?})]\nmod {name}_page {{}}\n");
    }
    source += &counterparts(&fs::read_to_string(root.join("docs/coming-from-c.md"))?);
    Ok(fs::write(
        Path::new(&env::var("OUT_DIR")?).join("pages.rs"),
        source,
    )?)
}

/// An item that links to each path on the page, so that `cargo doc` fails on one that does not
/// exist.
fn counterparts(page: &str) -> String {
    let paths = page
        .split('`')
        .skip(1)
        .step_by(2)
        .filter(|code| code.contains("::"));
    paths
        .map(|path| format!("/// [`{path}`]\n"))
        .chain(["pub mod counterparts {}\n".into()])
        .collect()
}
