//! Follows the quotes in a shell command, so that a value can be put anywhere in it and stay text.

/// What encloses a place in a command.
#[derive(Clone, Copy, PartialEq)]
enum Open {
    Single,
    Double,
    /// A subshell or a command substitution, in which quoting begins afresh.
    Bracket,
}

/// After any of these, what quotes mean depends on more than we follow.
const HARD: [&str; 5] = ["`", "((", "$[", "$'", "<<"];

/// A command that is written from left to right.
#[derive(Default)]
pub struct Line {
    pub text: Vec<u8>,
    open: Vec<Open>,
    escaped: bool,
    /// The last byte was a `$` that begins an expansion.
    dollar: bool,
    /// The text ends in a variable's name, which a letter would lengthen.
    in_variable: bool,
    /// How many `${` are open.
    expansions: usize,
    hard: Option<&'static str>,
    /// Where the last simple command begins.
    command: usize,
    /// The last word follows a `<` or a `>`, and whether it has begun.
    redirection: Option<bool>,
}

impl Line {
    /// Whether a brace here would be the shell's own: an escaped one, or part of `${`.
    pub fn claims_brace(&self) -> bool {
        self.escaped || self.dollar
    }

    /// Whether this place is in quotes, or in a here-document.
    pub fn is_quoted(&self) -> bool {
        matches!(self.open.last(), Some(Open::Single | Open::Double)) || self.is_in_here_document()
    }

    pub fn is_in_here_document(&self) -> bool {
        self.hard == Some("<<")
    }

    /// Whether this place is in the name of a file that is redirected to or from.
    pub fn is_in_redirection(&self) -> bool {
        self.redirection.is_some() && !self.is_in_here_document()
    }

    pub fn last_command(&self) -> &[u8] {
        &self.text[self.command..]
    }

    /// Call with each byte that is in no quotes.
    fn follow_commands(&mut self, byte: u8) {
        match (byte, self.redirection) {
            (b'<' | b'>', _) => self.redirection = Some(false),
            (b' ' | b'\t' | b'&', Some(false)) => {}
            (b';' | b'&' | b'|' | b'(' | b'`' | b'\n', _) => {
                (self.command, self.redirection) = (self.text.len(), None)
            }
            (b' ' | b'\t', _) => self.redirection = None,
            _ => self.redirection = self.redirection.and(Some(true)),
        }
    }

    fn extend(&mut self, bytes: &[u8]) {
        let last = bytes.iter().rfind(|byte| !byte.is_ascii_alphanumeric() && **byte != b'_');
        self.in_variable = last.map_or(self.in_variable, |byte| *byte == b'$');
        self.text.extend(bytes);
    }

    /// Adds a byte of the template.
    pub fn push(&mut self, byte: u8) {
        let (inside, after_dollar) = (self.open.last().copied(), std::mem::take(&mut self.dollar));
        self.extend(&[byte]);
        if std::mem::take(&mut self.escaped) {
            return;
        }
        if inside.is_none_or(|open| open == Open::Bracket) {
            self.follow_commands(byte);
        }
        let counts = |hard: &&str| match inside {
            Some(Open::Single) => false,
            Some(Open::Double) => ["`", "$["].contains(hard),
            _ => true,
        };
        let ends_here = |hard: &&str| self.text.ends_with(hard.as_bytes());
        self.hard = self.hard.or(HARD.into_iter().filter(counts).find(ends_here));
        match (inside, byte) {
            (Some(Open::Single), b'\'')
            | (Some(Open::Double), b'"')
            | (Some(Open::Bracket), b')') => {
                self.open.pop();
            }
            (Some(Open::Single), _) => {}
            (_, b'\\') => self.escaped = true,
            // The second of `$$` begins nothing.
            (_, b'$') => self.dollar = !after_dollar,
            (_, b'{') if after_dollar => self.expansions += 1,
            (_, b'}') => self.expansions = self.expansions.saturating_sub(1),
            (_, b'\'' | b'"') if self.expansions > 0 => self.hard = self.hard.or(Some("${")),
            (_, b'(') if after_dollar => self.open.push(Open::Bracket),
            (Some(Open::Double), _) => {}
            (_, b'(') => self.open.push(Open::Bracket),
            (_, b'\'') => self.open.push(Open::Single),
            (_, b'"') => self.open.push(Open::Double),
            (_, b'#') if self.ends_in_word("#") => self.hard = self.hard.or(Some("#")),
            // Its patterns end in a bracket that closes nothing.
            (Some(Open::Bracket), b' ' | b'\t')
                if self.ends_in_word("case ") || self.ends_in_word("case\t") =>
            {
                self.hard = self.hard.or(Some("case"));
            }
            _ => {}
        }
    }

    /// Whether the text ends in this, and a word begins there.
    fn ends_in_word(&self, ending: &str) -> bool {
        let is_break = |byte: &u8| byte.is_ascii_whitespace() || b";&|()".contains(byte);
        self.text
            .strip_suffix(ending.as_bytes())
            .is_some_and(|rest| rest.last().is_none_or(is_break))
    }

    /// Adds a value. An error is the piece of syntax after which that cannot be done safely.
    pub fn push_value(&mut self, value: &[u8]) -> Result<(), &'static str> {
        self.redirection = self.redirection.and(Some(true));
        let hard = self.hard.or((self.expansions > 0).then_some("${"));
        if is_plain(value) && !self.in_variable {
            self.extend(value);
            return Ok(());
        }
        hard.map_or(Ok(()), |hard| Err(hard.trim()))?;
        let escaped = value.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&b"'\\''"[..]);
        let [before, after] = match self.open.last() {
            Some(Open::Single) => ["", ""],
            Some(Open::Double) => ["\"'", "'\""],
            _ => ["'", "'"],
        };
        self.extend(&[before.as_bytes(), &escaped, after.as_bytes()].concat());
        Ok(())
    }
}

/// Whether it means itself to any shell, with no quotes.
pub fn is_plain(value: &[u8]) -> bool {
    !value.is_empty()
        && value.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:+".contains(byte))
}
