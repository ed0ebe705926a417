//! What users hand us: the error for bad input, and the one reader of the text files they write.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::de::{DeserializeOwned, value};
use toml::de::DeValue;

const LARGEST_FILE: u64 = 1 << 20;

/// Bad usage, config or input. The process exits 2.
#[derive(Debug)]
pub struct BadInput(String);

impl Display for BadInput {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for BadInput {}

pub fn bad(cause: impl Display) -> anyhow::Error {
    BadInput(cause.to_string()).into()
}

/// A value that cannot be used, and the keys that lead to it.
#[derive(Debug)]
pub struct BadKey {
    pub path: Vec<String>,
    pub cause: String,
}

impl BadKey {
    pub fn new(key: impl Display, cause: impl Display) -> Self {
        Self { path: vec![key.to_string()], cause: cause.to_string() }
    }

    pub fn within(mut self, table: impl Display) -> Self {
        self.path.insert(0, table.to_string());
        self
    }
}

impl From<scheduler::SettingError> for BadKey {
    fn from(error: scheduler::SettingError) -> Self {
        Self::new(error.key(), error)
    }
}

impl Display for BadKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.cause)
    }
}

/// One of `words`, read as the config reads it.
pub fn word<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    words: &'static [&'static str],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(words)
        .try_map(|word| T::deserialize(value::StringDeserializer::<value::Error>::new(word)))
}

/// `-` is standard input.
pub fn open_input(path: &Path) -> std::io::Result<File> {
    match path.as_os_str() == "-" {
        true => std::io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(path),
    }
}

/// A UTF-8 file of at most 1 MiB, without byte order marks. Files that were joined have one each, so
/// any line may begin with one.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let unreadable = |cause: &dyn Display| bad(format!("cannot read {}: {cause}", path.display()));
    let mut bytes = Vec::new();
    open_input(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| unreadable(&error))?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(unreadable(&"it is larger than the limit of 1 MiB"));
    }
    let text =
        String::from_utf8(bytes).map_err(|e| unreadable(&format!("{e}; save it as UTF-8")))?;
    Ok(text.split_inclusive('\n').map(|line| line.trim_start_matches('\u{feff}')).collect())
}

/// The line of the value at `path`, or of the innermost table on the way to it.
fn line_of(text: &str, path: &[String]) -> usize {
    let mut start = 0;
    if let Ok(document) = toml::de::DeTable::parse(text) {
        let mut value = &DeValue::Table(document.into_inner());
        for step in path {
            let inner = step.parse::<usize>().map_or_else(|_| value.get(step), |at| value.get(at));
            let Some(inner) = inner else { break };
            (start, value) = (inner.span().start, inner.get_ref());
        }
    }
    text[..start].matches('\n').count() + 1
}

/// A TOML file that passes `check`. An error names the line and the key.
pub fn read_toml<T: DeserializeOwned>(
    path: &Path,
    what: &str,
    check: impl FnOnce(&T) -> Result<(), BadKey>,
) -> anyhow::Result<T> {
    parse_toml(&read_text(path)?, path, what, check)
}

/// As [`read_toml`], given the file's text.
pub fn parse_toml<T: DeserializeOwned>(
    text: &str,
    file: &Path,
    what: &str,
    check: impl FnOnce(&T) -> Result<(), BadKey>,
) -> anyhow::Result<T> {
    let file = file.display();
    let value: T = toml::from_str(text)
        .map_err(|error| bad(format!("bad {what} {file}: {}", error.to_string().trim_end())))?;
    check(&value).map_err(|BadKey { path, cause }| {
        let key: Vec<_> =
            path.iter().filter(|step| step.parse::<usize>().is_err()).cloned().collect();
        let (line, key) = (line_of(text, &path), key.join("."));
        bad(format!("bad {what} {file}: line {line}, key {key}: {cause}"))
    })?;
    Ok(value)
}
