//! The config's lists of users, units and programs, which widen or narrow where gangs are looked for.

use host::{Filter, Kind, Selector};
use nix::unistd::User;
use serde::{Deserialize, Serialize};

use crate::base::BadKey;

const MOST_ENTRIES: usize = 256;

/// A user may be given by number, with or without quotes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a user's name or uid")]
enum Account {
    Uid(u32),
    Name(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lists {
    users: Vec<Account>,
    units: Vec<String>,
    programs: Vec<String>,
}

impl Account {
    fn uid(&self) -> Result<u32, BadKey> {
        match self {
            Self::Uid(uid) => Ok(*uid),
            Self::Name(name) => {
                let known = User::from_name(name).ok().flatten().map(|user| user.uid.as_raw());
                known
                    .or(name.parse().ok())
                    .ok_or_else(|| BadKey::new("users", format!("there is no user {name:?}")))
            }
        }
    }
}

impl Lists {
    /// Checks every entry. It may be slow, as users can be in a directory service.
    pub fn filter(&self) -> Result<Filter, BadKey> {
        let lengths = [
            ("users", self.users.len()),
            ("units", self.units.len()),
            ("programs", self.programs.len()),
        ];
        if let Some((key, _)) = lengths.into_iter().find(|(_, length)| *length > MOST_ENTRIES) {
            return Err(BadKey::new(
                key,
                format!("a list may have at most {MOST_ENTRIES} entries"),
            ));
        }
        let users = self.users.iter().map(Account::uid).collect::<Result<_, _>>()?;
        let mut filter = Filter { users, selectors: Vec::new() };
        for (key, kind, patterns) in
            [("units", Kind::Unit, &self.units), ("programs", Kind::Exe, &self.programs)]
        {
            for pattern in patterns {
                let refuse = |cause| BadKey::new(key, format!("{pattern:?}: {cause}"));
                filter.selectors.push(Selector::new(kind, pattern).map_err(refuse)?);
            }
        }
        Ok(filter)
    }
}
