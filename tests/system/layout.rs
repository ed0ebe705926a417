//! Imports point one way: no file or folder of any crate depends on itself through others.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The names that lead from a crate's root to a module.
type Module = Vec<String>;
/// For each folder: which of its entries import which. Its `mod.rs` is the entry with no name.
type Imports = BTreeMap<Module, BTreeSet<(String, String)>>;

fn sources(dir: &Path, module: &[String], found: &mut BTreeMap<Module, String>) {
    for path in std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let inner = [module, &[name.to_owned()]].concat();
        if path.is_dir() {
            sources(&path, &inner, found);
        } else if path.extension().unwrap() == "rs" && name != "tests" {
            let own = if ["lib", "main", "mod"].contains(&name) { module.into() } else { inner };
            found.insert(own, std::fs::read_to_string(path).unwrap());
        }
    }
}

/// Every path in the code, with `a::{b, c}` as `a::b` and `a::c`. Unit tests are left out.
fn paths(source: &str) -> Vec<Module> {
    let code = source.split("#[cfg(test)]\n").next().unwrap();
    let code: Vec<&str> = code.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let (mut found, mut stems, mut path) = (Vec::new(), Vec::<String>::new(), String::new());
    for letter in code.join(" ").chars() {
        match letter {
            _ if letter.is_alphanumeric() || "_:".contains(letter) => path.push(letter),
            '{' if path.ends_with("::") => stems.push(std::mem::take(&mut path)),
            _ => {
                if !path.is_empty() {
                    found.push(stems.concat() + &std::mem::take(&mut path));
                }
                stems.pop_if(|_| letter == '}');
            }
        }
    }
    let split = |path: &String| path.split("::").map(str::to_owned).collect();
    found.iter().filter(|path| path.contains("::")).map(split).collect()
}

fn imports(modules: &BTreeMap<Module, String>) -> Imports {
    let mut imports = Imports::new();
    for (from, source) in modules {
        for path in paths(source) {
            let mut to = from.clone();
            for name in path {
                match &*name {
                    "crate" => to.clear(),
                    "super" => drop(to.pop()),
                    _ => to.push(name),
                }
            }
            while !modules.contains_key(&to) {
                to.pop();
            }
            let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
            let entry = |module: &Module| module.get(shared).cloned().unwrap_or_default();
            if to != *from {
                imports.entry(from[..shared].into()).or_default().insert((entry(from), entry(&to)));
            }
        }
    }
    imports
}

/// What is left when every import that is on no cycle has been peeled away.
fn cycles(modules: &BTreeMap<Module, String>) -> Imports {
    let mut imports = imports(modules);
    for edges in imports.values_mut() {
        for _ in 0..edges.len() {
            let (from, to): (BTreeSet<String>, BTreeSet<String>) = edges.iter().cloned().unzip();
            edges.retain(|(a, b)| to.contains(a) && from.contains(b));
        }
    }
    imports.retain(|_, edges| !edges.is_empty());
    imports
}

#[test]
fn no_crate_has_an_import_cycle() {
    let mut found = BTreeMap::new();
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).unwrap() {
        let (dir, mut modules) = (entry.unwrap().path(), BTreeMap::new());
        sources(&dir.join("src"), &[], &mut modules);
        found.extend(cycles(&modules).into_iter().map(|(at, cycle)| ((dir.clone(), at), cycle)));
    }
    assert!(found.is_empty(), "{found:?}");
}

#[test]
fn a_cycle_is_found_between_folders_and_through_a_root() {
    let has_cycle = |last: &str| {
        let files =
            [("", "pub use a::x::X;"), ("a", ""), ("a x", "use crate::{b::Y, c};"), ("c", "")];
        let module = |name: &str| name.split_whitespace().map(str::to_owned).collect();
        let files = files.into_iter().chain([("b", last)]);
        !cycles(&files.map(|(name, code)| (module(name), format!("{code}\n"))).collect()).is_empty()
    };
    let lasts = ["use super::c::Z;", "crate::a::x::f();", "use crate::X;", "// crate::a::x"];
    assert_eq!(lasts.map(has_cycle), [false, true, true, false]);
}
