//! Changes a parsed jq expression into the one that runs.
//!
//! - The entry is not built as a value unless it has to be. A path such as `.payload.type` becomes a
//!   call that reads only that, which is several times as fast.
//! - Every part that can make a value larger, or give several, passes them through a meter. That bounds
//!   time and memory, for which jaq has no setting.
//! - Comparisons and arithmetic become calls that take numeric text as a number.

use std::mem::{discriminant, take};

use jaq_core::load::Arena;
use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::{BinaryOp, Pattern, Term};
use jaq_core::path::{Opt, Part, Path};

use super::natives::{ENTRY, METER, PATH};

/// Running an expression recurses as deep as it is nested, on the caller's stack.
const MAX_DEPTH: usize = 64;

const CONSTANTS: [&str; 6] = ["null", "true", "false", "empty", "nan", "infinite"];

type Expression<'s> = Term<&'s str>;
type Rewritten<'s> = Result<Expression<'s>, String>;

/// Where a part of the expression stands.
#[derive(Clone, Copy)]
struct Scope {
    /// `.` is the entry here.
    is_at_entry: bool,
    depth: usize,
}

impl Scope {
    fn deeper(self, levels: usize) -> Result<Self, String> {
        let depth = self.depth + levels;
        if depth > MAX_DEPTH {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        }
        Ok(Self { depth, ..self })
    }

    fn past_entry(self) -> Self {
        Self { is_at_entry: false, ..self }
    }
}

pub(super) struct Rewriter<'s> {
    arena: &'s Arena,
    paths: Vec<Vec<String>>,
}

impl<'s> Rewriter<'s> {
    pub(super) fn new(arena: &'s Arena) -> Self {
        Self { arena, paths: Vec::new() }
    }

    pub(super) fn into_paths(self) -> Vec<Vec<String>> {
        self.paths
    }

    pub(super) fn rewrite(&mut self, term: Expression<'s>) -> Rewritten<'s> {
        match term {
            Term::Call("select", mut condition) if condition.len() == 1 => {
                self.rewrite(condition.remove(0))
            }
            term => self.term(term, Scope { is_at_entry: true, depth: 0 }),
        }
    }

    fn term(&mut self, term: Expression<'s>, scope: Scope) -> Rewritten<'s> {
        let scope = scope.deeper(1)?;
        match term {
            Term::Num(_) | Term::Var(_) | Term::Break(_) | Term::Arr(None) => Ok(term),
            Term::Call(name, ref arguments)
                if arguments.is_empty() && CONSTANTS.contains(&name) =>
            {
                Ok(term)
            }
            Term::Id => Ok(if scope.is_at_entry { call(ENTRY) } else { term }),
            Term::Str(None, parts) => self.text(None, parts, scope),
            Term::Path(head, path) => self.path(*head, path, scope),
            Term::BinOp(left, operator, right) => self.operation(*left, operator, *right, scope),
            Term::Neg(inner) => Ok(Term::Neg(self.term(*inner, scope)?.into())),
            Term::Arr(Some(inner)) => {
                Ok(metered(Term::Arr(Some(self.term(*inner, scope)?.into()))))
            }
            Term::TryCatch(body, handler) => {
                let handler = handler.map(|handler| self.term(*handler, scope.past_entry()));
                let handler = handler.transpose()?.map(Box::new);
                Ok(Term::TryCatch(self.term(*body, scope)?.into(), handler))
            }
            Term::IfThenElse(branches, otherwise) => {
                let scope = scope.deeper(branches.len() - 1)?;
                let branches = branches
                    .into_iter()
                    .map(|(test, then)| Ok((self.term(test, scope)?, self.term(then, scope)?)))
                    .collect::<Result<_, String>>()?;
                let otherwise = self.term(*otherwise.unwrap_or_default(), scope)?;
                Ok(Term::IfThenElse(branches, Some(otherwise.into())))
            }
            _ if scope.is_at_entry => Ok(piped(call(ENTRY), self.term(term, scope.past_entry())?)),
            Term::Recurse => Ok(metered(term)),
            Term::Str(format, parts) => self.text(format, parts, scope),
            Term::Label(name, body) => Ok(Term::Label(name, self.term(*body, scope)?.into())),
            Term::Obj(members) => {
                let scope = scope.deeper(members.len())?;
                let members = members.into_iter().map(|(key, value)| {
                    let value = value.map(|value| self.term(value, scope)).transpose()?;
                    Ok((self.term(key, scope)?, value))
                });
                Ok(metered(Term::Obj(members.collect::<Result<_, String>>()?)))
            }
            Term::Fold(kind, source, pattern, steps) => {
                let (source, pattern) = (self.term(*source, scope)?, self.pattern(pattern, scope)?);
                Ok(metered(Term::Fold(kind, source.into(), pattern, self.all(steps, scope)?)))
            }
            Term::Call(name, arguments) => match refusal(name, arguments.len()) {
                Some(why) => Err(format!("{name} cannot be used in a filter: {why}")),
                None => {
                    check_regex(name, &arguments)?;
                    Ok(metered(Term::Call(name, self.all(arguments, scope)?)))
                }
            },
            Term::Def(..) => {
                Err("def cannot be used in a filter: it could loop for ever".to_owned())
            }
        }
    }

    fn all(
        &mut self,
        terms: Vec<Expression<'s>>,
        scope: Scope,
    ) -> Result<Vec<Expression<'s>>, String> {
        terms.into_iter().map(|term| self.term(term, scope)).collect()
    }

    fn text(
        &mut self,
        format: Option<&'s str>,
        parts: Vec<StrPart<&'s str, Expression<'s>>>,
        scope: Scope,
    ) -> Rewritten<'s> {
        if let Some(text) = constant(&parts) {
            return Ok(Term::Str(format, vec![StrPart::Str(self.arena.alloc(text).as_str())]));
        }
        let scope = scope.deeper(parts.len())?;
        let parts = parts.into_iter().map(|part| match part {
            StrPart::Term(term) => self.term(term, scope).map(StrPart::Term),
            plain => Ok(plain),
        });
        Ok(metered(Term::Str(format, parts.collect::<Result<_, _>>()?)))
    }

    fn path(
        &mut self,
        head: Expression<'s>,
        Path(mut parts): Path<Expression<'s>>,
        scope: Scope,
    ) -> Rewritten<'s> {
        let key = |(part, strictness): &(Part<Expression<'s>>, Opt)| match (part, strictness) {
            (Part::Index(Term::Str(None, key)), Opt::Essential) => constant(key),
            _ => None,
        };
        let keys: Vec<_> = parts.iter().map_while(key).collect();
        let head = if scope.is_at_entry && matches!(head, Term::Id) && !keys.is_empty() {
            parts.drain(..keys.len());
            let number = self.arena.alloc(self.paths.len().to_string());
            self.paths.push(keys);
            Term::Call(PATH, vec![Term::Num(number.as_str())])
        } else {
            self.term(head, scope)?
        };
        if parts.is_empty() {
            return Ok(head);
        }
        let (scope, is_plain) =
            (scope.deeper(parts.len())?, parts.iter().all(|p| key(p).is_some()));
        for (part, _) in &mut parts {
            let bounds = match part {
                Part::Index(index) => [Some(index), None],
                Part::Range(from, to) => [from.as_mut(), to.as_mut()],
            };
            for bound in bounds.into_iter().flatten() {
                *bound = self.term(take(bound), scope)?;
            }
        }
        let path = Term::Path(head.into(), Path(parts));
        Ok(if is_plain { path } else { metered(path) })
    }

    fn operation(
        &mut self,
        left: Expression<'s>,
        operator: BinaryOp<&'s str>,
        right: Expression<'s>,
        scope: Scope,
    ) -> Rewritten<'s> {
        let (operator, right_scope) = match operator {
            BinaryOp::Comma | BinaryOp::Or | BinaryOp::And => {
                let chain = self.chain(operands(left, &operator, right), &operator, scope)?;
                return Ok(if matches!(operator, BinaryOp::Comma) {
                    metered(chain)
                } else {
                    chain
                });
            }
            BinaryOp::Cmp(how) => {
                return Ok(Term::Call(how.as_str(), self.all(vec![left, right], scope)?));
            }
            BinaryOp::Math(how) => {
                return Ok(metered(Term::Call(how.as_str(), self.all(vec![left, right], scope)?)));
            }
            BinaryOp::Pipe(None) => (operator, scope.past_entry()),
            BinaryOp::Pipe(Some(pattern)) => {
                (BinaryOp::Pipe(Some(self.pattern(pattern, scope)?)), scope)
            }
            BinaryOp::Alt => (operator, scope),
            // `.type = "refund"` is valid jq, and would choose every entry.
            _ => return Err("a filter cannot assign; to compare, write ==".to_owned()),
        };
        let (left, right) = (self.term(left, scope)?, self.term(right, right_scope)?);
        Ok(Term::BinOp(left.into(), operator, right.into()))
    }

    /// Joins the operands by halves, so that a long list is not a deep one.
    fn chain(
        &mut self,
        mut operands: Vec<Expression<'s>>,
        operator: &BinaryOp<&'s str>,
        scope: Scope,
    ) -> Rewritten<'s> {
        if operands.len() == 1 {
            return self.term(operands.remove(0), scope);
        }
        let (later, scope) = (operands.split_off(operands.len() / 2), scope.deeper(1)?);
        let (left, right) =
            (self.chain(operands, operator, scope)?, self.chain(later, operator, scope)?);
        Ok(Term::BinOp(left.into(), operator.clone(), right.into()))
    }

    fn pattern(
        &mut self,
        pattern: Pattern<&'s str>,
        scope: Scope,
    ) -> Result<Pattern<&'s str>, String> {
        Ok(match pattern {
            Pattern::Var(_) => pattern,
            Pattern::Arr(elements) => {
                let scope = scope.deeper(elements.len())?;
                let elements = elements.into_iter().map(|element| self.pattern(element, scope));
                Pattern::Arr(elements.collect::<Result<_, _>>()?)
            }
            Pattern::Obj(members) => {
                let scope = scope.deeper(members.len())?.past_entry();
                let members = members
                    .into_iter()
                    .map(|(key, inner)| Ok((self.term(key, scope)?, self.pattern(inner, scope)?)));
                Pattern::Obj(members.collect::<Result<_, String>>()?)
            }
        })
    }
}

/// The operands of `a or b or c`, in order.
fn operands<'s>(
    left: Expression<'s>,
    operator: &BinaryOp<&'s str>,
    right: Expression<'s>,
) -> Vec<Expression<'s>> {
    let (mut unread, mut found) = (vec![right, left], Vec::new());
    while let Some(term) = unread.pop() {
        match term {
            Term::BinOp(left, own, right) if discriminant(&own) == discriminant(operator) => {
                unread.extend([*right, *left]);
            }
            operand => found.push(operand),
        }
    }
    found
}

/// The string's text, unless it has `\(...)` in it.
fn constant(parts: &[StrPart<&str, Expression<'_>>]) -> Option<String> {
    let plain = |part: &StrPart<&str, _>| match part {
        StrPart::Str(text) => Some((*text).to_owned()),
        StrPart::Char(character) => Some(character.to_string()),
        StrPart::Term(_) => None,
    };
    parts.iter().map(plain).collect()
}

/// Refuses a regular expression that would fail every entry.
fn check_regex(name: &str, arguments: &[Expression<'_>]) -> Result<(), String> {
    let flags_at = match name {
        "test" | "match" | "capture" | "scan" | "splits" => 1,
        "split" if arguments.len() == 2 => 1,
        "sub" | "gsub" => 2,
        _ => return Ok(()),
    };
    let text = |at: usize| match arguments.get(at) {
        None => Some(String::new()),
        Some(Term::Str(None, parts)) => constant(parts),
        Some(_) => None,
    };
    // Flags such as x decide what a pattern means.
    let Some(flags) = text(flags_at) else { return Ok(()) };
    super::regex::compile(&text(0).unwrap_or_default(), &flags)
        .map(drop)
        .map_err(|why| format!("the regular expression of {name} is not valid: {why}"))
}

fn refusal(name: &str, arguments: usize) -> Option<&'static str> {
    Some(match name {
        "repeat" | "while" | "until" | "combinations" | "jn" | "yn" => "it could run for ever",
        "recurse" if arguments > 0 => "it could run for ever",
        "now" | "env" | "localtime" | "strflocaltime" => "another run would choose other entries",
        "halt" | "halt_error" | "debug" | "stderr" => "a filter only says yes or no",
        "del" | "delpaths" | "setpath" | "pick" | "walk" | "map_values" => {
            "a filter chooses entries, and cannot change them"
        }
        _ => return None,
    })
}

fn call(name: &str) -> Expression<'_> {
    Term::Call(name, Vec::new())
}

fn piped<'s>(left: Expression<'s>, right: Expression<'s>) -> Expression<'s> {
    Term::BinOp(left.into(), BinaryOp::Pipe(None), right.into())
}

fn metered(term: Expression<'_>) -> Expression<'_> {
    piped(term, call(METER))
}
