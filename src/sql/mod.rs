//! Statement text: masking what may be secret, and normalising it for grouping.

mod lexer;

use lexer::{Lexer, Token};

use crate::text::{Text, until_nul};

const MASK: &str = "'?'";

/// What becomes of string literals and comments as text is read from a backend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Literals {
    Mask,
    Keep,
}

impl Literals {
    /// The one way in for SQL. `bytes` starts where the statement does, and may stop anywhere.
    pub fn admit(self, bytes: &[u8]) -> Text {
        let sql = String::from_utf8_lossy(until_nul(bytes));
        match self {
            Self::Keep => Text::from(&*sql),
            Self::Mask => {
                let mut masked = String::with_capacity(sql.len());
                mask(&sql, true, &mut masked);
                Text::from(masked.trim())
            }
        }
    }
}

fn is_word(token: Option<Token>, word: &str) -> bool {
    matches!(token, Some(Token::Word(found)) if found.eq_ignore_ascii_case(word))
}

fn is_code(token: &Token) -> bool {
    !matches!(token, Token::Space(_) | Token::Comment)
}

/// Whether `statement` is a DO block whose body follows SQL's quoting rules. The body has to look
/// the part as well, because a LANGUAGE clause after it may have been cut off.
fn is_plpgsql_block(statement: Lexer, body: &str) -> bool {
    let mut tokens = statement.filter(is_code).take_while(|token| *token != Token::Other(";"));
    if !is_word(tokens.next(), "do") {
        return false;
    }
    while let Some(token) = tokens.next() {
        if is_word(Some(token), "language") && !is_word(tokens.next(), "plpgsql") {
            return false;
        }
    }
    let mut code = Lexer(body).filter(is_code);
    let first = code.next();
    is_word(first, "declare")
        || first == Some(Token::Other("<"))
        || is_word(first, "begin") && code.next() != Some(Token::Other("{"))
}

fn mask(sql: &str, outermost: bool, out: &mut String) {
    let mut lexer = Lexer(sql);
    let mut statement = lexer.clone();
    let mut previous = None;
    while let Some(token) = lexer.next() {
        match token {
            Token::Dollar { tag, body, closed } if outermost && is_plpgsql_block(statement.clone(), body) => {
                out.push_str(tag);
                mask(body, false, out);
                out.push_str(if closed { tag } else { "" });
            }
            // A password in the wrong quotes is a syntax error, and still a password.
            Token::Quoted(_) if is_word(previous, "password") => out.push_str(MASK),
            Token::Literal | Token::Dollar { .. } => out.push_str(MASK),
            Token::Comment if out.ends_with(char::is_whitespace) => {}
            Token::Comment => out.push(' '),
            Token::Word(text)
            | Token::Number(text)
            | Token::Quoted(text)
            | Token::Space(text)
            | Token::Other(text) => out.push_str(text),
        }
        if token == Token::Other(";") {
            statement = lexer.clone();
        }
        if is_code(&token) {
            previous = Some(token);
        }
    }
}

/// The text that statements share when they differ only in constants, spacing or list length.
pub fn normalise(sql: &str) -> String {
    let mut out = String::with_capacity(sql.len());
    let mut lexer = Lexer(sql);
    let mut statement = lexer.clone();
    while let Some(token) = lexer.next() {
        match token {
            Token::Dollar { tag, body, .. } if is_plpgsql_block(statement.clone(), body) => {
                out.extend([tag, " ", &normalise(body), " ", tag]);
            }
            Token::Number(_) | Token::Literal | Token::Dollar { .. } => {
                match out.trim_end().strip_suffix("?,") {
                    Some(before) => out.truncate(before.len() + 1),
                    None => out.push('?'),
                }
            }
            Token::Space(_) | Token::Comment if out.is_empty() || out.ends_with(' ') => {}
            Token::Space(_) | Token::Comment => out.push(' '),
            Token::Word(text) | Token::Quoted(text) | Token::Other(text) => out.push_str(text),
        }
        if token == Token::Other(";") {
            statement = lexer.clone();
        }
    }
    out.truncate(out.trim_end_matches([' ', ';']).len());
    out
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn masked(sql: &str) -> String {
        Literals::Mask.admit(sql.as_bytes()).to_string()
    }

    #[test]
    fn masks_every_quoting_form() {
        for (sql, expected) in [
            ("ALTER ROLE a PASSWORD 'it''s'", "ALTER ROLE a PASSWORD '?'"),
            (r"SELECT E'a\'b', 1", "SELECT '?', 1"),
            ("SELECT U&'d!0061t' UESCAPE '!', x'1f', n'a'", "SELECT U&'?' UESCAPE '?', x'?', n'?'"),
            ("SELECT $$a$$, $t$ $$ $t$, $1, a$b$c", "SELECT '?', '?', $1, a$b$c"),
            ("SELECT /* a /* b */ c */1 -- d\n, \"it's\"", "SELECT 1 , \"it's\""),
            ("ALTER ROLE a PASSWORD \"typo\"", "ALTER ROLE a PASSWORD '?'"),
            (r"SELECT 'C:\', 'b' FROM t", "SELECT '?'"),
            (r"SELECT 'a\\', 2", "SELECT '?', 2"),
            ("CREATE FUNCTION f() RETURNS int AS $$BEGIN x; END$$", "CREATE FUNCTION f() RETURNS int AS '?'"),
        ] {
            assert_eq!(masked(sql), expected);
        }
    }

    #[test]
    fn only_plpgsql_blocks_keep_their_code() {
        for (sql, expected) in [
            ("DO $$BEGIN PERFORM f('a', $x$b$x$); /* c */END$$", "DO $$BEGIN PERFORM f('?', '?'); END$$"),
            (
                "SET a = 1; do language plpgsql $b$ DECLARE s text := 'cut",
                "SET a = 1; do language plpgsql $b$ DECLARE s text := '?'",
            ),
            ("DO $$ BEGIN x(\"a\") $$ LANGUAGE plperl", "DO '?' LANGUAGE plperl"),
            ("DO $$ connect(\"cut", "DO '?'"),
            ("DO $$ BEGIN { connect(\"a\") cut", "DO '?'"),
            ("DO 'BEGIN END'", "DO '?'"),
        ] {
            assert_eq!(masked(sql), expected);
        }
    }

    #[test]
    fn normalises_constants_and_lists() {
        assert_eq!(
            normalise("SELECT a1\n  FROM t WHERE b IN (1, 2,3) AND c = '?';"),
            "SELECT a1 FROM t WHERE b IN (?) AND c = ?"
        );
    }

    fn fragment() -> impl Strategy<Value = String> {
        let noise = r#"[a-c"$/*;\\ é-]{0,6}"#;
        prop_oneof![
            "(SELECT|a\\$b|1e5|\\$1|\"it's\"|,|;|\\(|e)",
            (noise, noise).prop_map(|(a, b)| format!("'{a}§''§{b}'")),
            noise.prop_map(|a| format!(r"E'§\'{}§'", a.replace('\\', r"\\"))),
            noise.prop_map(|a| format!("$tag$§'{a}§$tag$")),
            noise.prop_map(|a| format!("-- §'{a}§\n")),
            Just("/* §' /* § */ § */".to_owned()),
        ]
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_secret_survives_wherever_the_text_is_cut(
            fragments in prop::collection::vec(fragment(), 0..8),
            in_block: bool,
        ) {
            let sql = fragments.join(" ");
            let sql = if in_block { format!("DO $do$ BEGIN {sql} END $do$") } else { sql };
            for cut in 0..=sql.len() {
                let shown = Literals::Mask.admit(&sql.as_bytes()[..cut]);
                prop_assert!(!shown.contains('§'), "{sql:?} cut at {cut} shows {shown:?}");
            }
        }

        #[test]
        fn any_bytes_come_out_safe(bytes in prop::collection::vec(prop::sample::select(&b"'\"$\\eE-/*;do \n\x1b\xc3\xa9\x9b1"[..]), 0..40)) {
            let shown = Literals::Mask.admit(&bytes);
            prop_assert!(!Text::from(normalise(&shown)).to_string().contains(char::is_control));
        }
    }
}
