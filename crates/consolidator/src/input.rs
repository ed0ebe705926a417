//! What users hand us: the error for bad input, and the one reader of the text files they write.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::Read;
use std::path::Path;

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

impl From<engine::SettingError> for BadKey {
    fn from(error: engine::SettingError) -> Self {
        Self::new(error.key(), error)
    }
}

impl Display for BadKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.cause)
    }
}

/// A UTF-8 file of at most 1 MiB, without its byte order mark.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let unreadable = |cause: &dyn Display| bad(format!("cannot read {}: {cause}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| unreadable(&error))?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(unreadable(&"it is larger than the limit of 1 MiB"));
    }
    let text =
        String::from_utf8(bytes).map_err(|e| unreadable(&format!("{e}; save it as UTF-8")))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
