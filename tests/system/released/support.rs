//! The files of each release, and comparisons that allow a later one to add fields.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::sandbox::*;

/// A folder of `tests/data`, named after the commit whose binary wrote it. It is never edited.
#[derive(Clone, Copy)]
pub struct Release(pub &'static str);

pub const CF30238: Release = Release("cf30238");
pub const DFDD0B5: Release = Release("dfdd0b5");
pub const RELEASES: [Release; 2] = [CF30238, DFDD0B5];

pub fn data(name: &str) -> PathBuf {
    PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data")).join(name)
}

impl Release {
    pub fn path(self, name: &str) -> PathBuf {
        data(self.0).join(name)
    }

    pub fn text(self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn json(self, name: &str) -> Value {
        parse(&self.text(name))
    }

    /// Copies a file or a folder into the sandbox, under the same name.
    pub fn copy(self, name: &str, sandbox: &Sandbox) {
        let copied = sandbox.command("cp").arg("-R").arg(self.path(name)).arg(name).status();
        assert!(copied.unwrap().success());
    }

    /// A record as this user would have written it in this boot and this sandbox.
    pub fn as_of_now(self, name: &str, sandbox: &Sandbox) -> String {
        let boot = format!("{:?}", procfs::sys::kernel::random::boot_id().unwrap());
        let user = rustix::process::geteuid().as_raw().to_string();
        let text = self.text(name).replace("/tmp/example/", sandbox.path("").to_str().unwrap());
        with_field(&with_field(&text, "boot_id", &boot), "user", &user)
    }

    /// Every field of its file `name` is in `new`.
    #[track_caller]
    pub fn assert_fields_kept(self, name: &str, new: &Value) {
        assert_fields_kept(&self.json(name), new, &format!("{}/{name}", self.0));
    }
}

pub fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// Sets every field of this name, and leaves the rest of the text as the release wrote it.
pub fn with_field(text: &str, key: &str, value: &str) -> String {
    let field = regex_lite::Regex::new(&format!(r#""{key}": ?[^,}}\n]+"#)).unwrap();
    field.replace_all(text, format!(r#""{key}":{value}"#)).into()
}

/// Every field of `old` is in `new`, with the same type unless one of them is null.
#[track_caller]
pub fn assert_fields_kept(old: &Value, new: &Value, path: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, value) in old {
                assert!(new.contains_key(key), "{path}.{key} has gone");
                assert_fields_kept(value, &new[key], &format!("{path}.{key}"));
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            old.iter().zip(new).for_each(|(old, new)| assert_fields_kept(old, new, path));
        }
        (Value::Null, _) | (_, Value::Null) => {}
        _ => assert_eq!(std::mem::discriminant(old), std::mem::discriminant(new), "{path}"),
    }
}

/// Every value of `old` is in `new`, which may have more fields.
#[track_caller]
pub fn assert_values_kept(old: &Value, new: &Value, path: &str) {
    match old {
        Value::Object(old) => {
            for (key, old) in old {
                assert_values_kept(old, &new[key], &format!("{path}.{key}"));
            }
        }
        Value::Array(old) => {
            assert_eq!(Some(old.len()), new.as_array().map(Vec::len), "{path}: {new}");
            for (at, old) in old.iter().enumerate() {
                assert_values_kept(old, &new[at], &format!("{path}[{at}]"));
            }
        }
        _ => assert_eq!(old, new, "{path}"),
    }
}
