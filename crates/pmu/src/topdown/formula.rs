//! Formulas over counts, in the part of Python's syntax that Intel's files use.

use std::collections::BTreeSet;
use std::iter::Peekable;

const MOST_TOKENS: usize = 4096;
const DEEPEST: usize = 128;
/// From the loosest binding to the tightest.
const OPERATORS: [&[&str]; 3] = [&["<", ">"], &["+", "-"], &["*", "/"]];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Formula {
    Number(f64),
    Name(String),
    /// An operator, `min` or `max`.
    Apply(&'static str, Box<[Formula; 2]>),
    /// The condition, the value if it holds, and the value if not.
    Choose(Box<[Formula; 3]>),
}

type Tokens<'a> = Peekable<std::vec::IntoIter<&'a str>>;

fn tokens(text: &str) -> Vec<&str> {
    let (mut rest, mut tokens) = (text.trim_start(), Vec::new());
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|c: char| !c.is_ascii_alphanumeric() && !"_.".contains(c));
        let (token, after) = rest.split_at(word.unwrap_or(rest.len()).max(first.len_utf8()));
        tokens.push(token);
        rest = after.trim_start();
    }
    tokens
}

fn expect(tokens: &mut Tokens, wanted: &str) -> Result<(), String> {
    tokens.next_if_eq(&wanted).map(drop).ok_or_else(|| format!("{wanted:?} is missing"))
}

fn choice(tokens: &mut Tokens, depth: usize) -> Result<Formula, String> {
    let value = operation(tokens, 0, depth)?;
    if tokens.next_if_eq(&"if").is_none() {
        return Ok(value);
    }
    let condition = operation(tokens, 0, depth)?;
    expect(tokens, "else")?;
    Ok(Formula::Choose([condition, value, choice(tokens, depth + 1)?].into()))
}

fn operation(tokens: &mut Tokens, level: usize, depth: usize) -> Result<Formula, String> {
    let Some(operators) = OPERATORS.get(level) else { return operand(tokens, depth + 1) };
    let mut left = operation(tokens, level + 1, depth)?;
    while let Some(operator) =
        operators.iter().find(|operator| tokens.next_if_eq(*operator).is_some())
    {
        let operator = match *operator {
            "<" if tokens.next_if_eq(&"=").is_some() => "<=",
            ">" if tokens.next_if_eq(&"=").is_some() => ">=",
            plain => plain,
        };
        left = Formula::Apply(operator, [left, operation(tokens, level + 1, depth)?].into());
    }
    Ok(left)
}

fn operand(tokens: &mut Tokens, depth: usize) -> Result<Formula, String> {
    match tokens.next().ok_or("it ends too soon")? {
        _ if depth > DEEPEST => Err(format!("it is nested more than {DEEPEST} deep")),
        "-" => Ok(Formula::Apply("-", [Formula::Number(0.0), operand(tokens, depth + 1)?].into())),
        "(" => choice(tokens, depth).and_then(|inner| expect(tokens, ")").map(|()| inner)),
        function @ ("min" | "max") => {
            expect(tokens, "(")?;
            let function = if function == "min" { "min" } else { "max" };
            let mut value = choice(tokens, depth)?;
            while tokens.next_if_eq(&",").is_some() {
                value = Formula::Apply(function, [value, choice(tokens, depth)?].into());
            }
            expect(tokens, ")").map(|()| value)
        }
        name if name.starts_with(|c: char| c.is_ascii_alphabetic()) => {
            Ok(Formula::Name(name.into()))
        }
        other => other.parse().map(Formula::Number).map_err(|_| format!("{other:?} is unexpected")),
    }
}

impl Formula {
    pub fn parse(text: &str) -> Result<Self, String> {
        let tokens = tokens(text);
        if tokens.len() > MOST_TOKENS {
            return Err(format!("it has more than {MOST_TOKENS} terms"));
        }
        let tokens = &mut tokens.into_iter().peekable();
        let formula = choice(tokens, 0)?;
        tokens.next().map_or(Ok(formula), |extra| Err(format!("{extra:?} is unexpected")))
    }

    /// Replaces every name. A branch that can then never be taken is dropped, with its events.
    /// `None` if a name that is needed has no meaning.
    pub fn bind(&self, meaning: &mut impl FnMut(&str) -> Option<Self>) -> Option<Self> {
        Some(match self {
            Self::Number(_) => self.clone(),
            Self::Name(name) => meaning(name)?,
            Self::Apply(operator, pair) => {
                Self::Apply(operator, [pair[0].bind(meaning)?, pair[1].bind(meaning)?].into())
            }
            Self::Choose(parts) => match parts[0].bind(meaning)? {
                Self::Number(holds) => parts[if holds == 0.0 { 2 } else { 1 }].bind(meaning)?,
                condition => Self::Choose(
                    [condition, parts[1].bind(meaning)?, parts[2].bind(meaning)?].into(),
                ),
            },
        })
    }

    pub fn names(&self) -> BTreeSet<&str> {
        match self {
            Self::Number(_) => BTreeSet::new(),
            Self::Name(name) => BTreeSet::from([name.as_str()]),
            Self::Apply(_, pair) => pair.iter().flat_map(Self::names).collect(),
            Self::Choose(parts) => parts.iter().flat_map(Self::names).collect(),
        }
    }

    /// `None` if a count is missing, or something is divided by zero.
    pub fn value(&self, count: &impl Fn(&str) -> Option<f64>) -> Option<f64> {
        let value = match self {
            Self::Number(number) => *number,
            Self::Name(name) => count(name)?,
            Self::Choose(parts) => {
                parts[if parts[0].value(count)? == 0.0 { 2 } else { 1 }].value(count)?
            }
            Self::Apply(operator, pair) => {
                let (a, b) = (pair[0].value(count)?, pair[1].value(count)?);
                match *operator {
                    "+" => a + b,
                    "-" => a - b,
                    "*" => a * b,
                    "/" => a / b,
                    "<" => f64::from(a < b),
                    ">" => f64::from(a > b),
                    "<=" => f64::from(a <= b),
                    ">=" => f64::from(a >= b),
                    "min" => a.min(b),
                    _ => a.max(b),
                }
            }
        };
        value.is_finite().then_some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_have_the_values_that_python_gives_them() {
        let count = |name: &str| (name == "a").then_some(6.0);
        for (text, value) in [
            ("1 - 2 - 3 * a / 4", Some(-5.5)),
            ("100 * ( max( 0 , min( a , 2.5 ) ) ) + -1e1", Some(240.0)),
            ("1 + 1 if a > 7 else 3 if a < 7 else b", Some(3.0)),
            ("a / ( a - 6 )", None),
            ("( a > = 6 ) + ( a <= 5 )", Some(1.0)),
            ("a + b", None),
        ] {
            assert_eq!(Formula::parse(text).unwrap().value(&count), value, "{text}");
        }
    }

    #[test]
    fn a_bad_formula_is_refused() {
        for text in ["", "1 +", "(1", "1 2", "a if b", "é", &"(".repeat(200), &"1+".repeat(5000)] {
            assert!(Formula::parse(text).is_err(), "{text}");
        }
    }
}
