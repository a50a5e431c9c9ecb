//! Decodes CBOR and checks it against the schema, in any key order, integer width or length form.

use std::borrow::Cow;

use minicbor::Decoder;
use minicbor::data::Type as Cbor;

use super::schema::{self, Presence, Rule, Type};
use super::{DecodeError, MAX_DEPTH};

const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// One byte can be an item, so the size limit alone would allow a tree of half a gigabyte.
const MAX_ITEMS: usize = 1 << 21;
/// A declared length is only a claim until the items arrive.
const MAX_RESERVED_ITEMS: u64 = 1024;
const LADDER: [u64; 4] = [1, 2, 3, 5];

type Result<T> = std::result::Result<T, DecodeError>;

/// A checked message. Strings borrow from the input unless they came in chunks.
pub enum Value<'a> {
    Uint(u64),
    Int(i64),
    Bool(bool),
    Bytes(Cow<'a, [u8]>),
    Text(Cow<'a, str>),
    Array(Vec<Value<'a>>),
    /// Each value with the index of its member in the rule.
    Map(&'static Rule, Vec<(usize, Value<'a>)>),
}

pub fn decode<'a>(kind: &Type, data: &'a [u8]) -> Result<Value<'a>> {
    if data.len() > MAX_MESSAGE_BYTES {
        return Err(too_long());
    }
    let (value, rest) = first_message(kind, data)?;
    match rest.len() {
        0 => Ok(value),
        extra => Err(DecodeError::new(format_args!("{extra} trailing bytes"))),
    }
}

/// Decodes a CBOR sequence, up to its first error. The limits apply to each message.
pub fn decode_sequence<'a>(
    kind: &'a Type,
    mut data: &'a [u8],
) -> impl Iterator<Item = Result<Value<'a>>> {
    (0usize..).map_while(move |index| {
        let input = std::mem::take(&mut data);
        (!input.is_empty()).then(|| {
            let (value, rest) =
                first_message(kind, input).map_err(|e| e.under(format_args!("[{index}]")))?;
            data = rest;
            Ok(value)
        })
    })
}

fn first_message<'a>(kind: &Type, data: &'a [u8]) -> Result<(Value<'a>, &'a [u8])> {
    let mut reader = Reader {
        cbor: Decoder::new(data),
        items_left: MAX_ITEMS,
        closed: false,
    };
    let value = reader.value(kind)?;
    match reader.cbor.position() {
        end if end > MAX_MESSAGE_BYTES => Err(too_long()),
        end => Ok((value, &data[end..])),
    }
}

fn too_long() -> DecodeError {
    DecodeError::new(format_args!("longer than {MAX_MESSAGE_BYTES} bytes"))
}

#[derive(Clone)]
struct Reader<'a> {
    cbor: Decoder<'a>,
    items_left: usize,
    /// Inside a contract, where an unknown key is an error.
    closed: bool,
}

impl<'a> Reader<'a> {
    fn value(&mut self, expected: &Type) -> Result<Value<'a>> {
        let found = self.cbor.datatype()?;
        let unsigned = matches!(found, Cbor::U8 | Cbor::U16 | Cbor::U32 | Cbor::U64);
        match (expected, found) {
            (&Type::Uint(min, max), _) if unsigned => match self.cbor.u64()? {
                n if n < min => Err(DecodeError::new(format_args!("{n} is below {min}"))),
                n if n > max => Err(DecodeError::new(format_args!("{n} is above {max}"))),
                n => Ok(Value::Uint(n)),
            },
            (Type::Ladder, _) if unsigned => match self.cbor.u64()? {
                n if LADDER.contains(&n) => Ok(Value::Uint(n)),
                n => Err(DecodeError::new(format_args!("{n} is none of {LADDER:?}"))),
            },
            (Type::Int, _) if unsigned || is_negative(found) => i64::try_from(self.cbor.int()?)
                .map(Value::Int)
                .map_err(|_| DecodeError::new("does not fit in 64 signed bits")),
            (Type::Bool, Cbor::Bool) => Ok(Value::Bool(self.cbor.bool()?)),
            (Type::Text | Type::Prompt, Cbor::String | Cbor::StringIndef) => {
                self.text().map(Value::Text)
            }
            (Type::Bytes, Cbor::Bytes | Cbor::BytesIndef) => self.bytes().map(Value::Bytes),
            (&Type::Sized(size), Cbor::Bytes | Cbor::BytesIndef) => match self.bytes()? {
                bytes if bytes.len() == size => Ok(Value::Bytes(bytes)),
                bytes => Err(DecodeError::new(format_args!(
                    "expected {size} bytes, found {}",
                    bytes.len()
                ))),
            },
            (Type::Array(item), Cbor::Array | Cbor::ArrayIndef) => {
                self.array(item).map(Value::Array)
            }
            (Type::NonEmpty(item), Cbor::Array | Cbor::ArrayIndef) => match self.array(item)? {
                items if items.is_empty() => Err(DecodeError::new("must not be empty")),
                items => Ok(Value::Array(items)),
            },
            (Type::Prompt, Cbor::Array | Cbor::ArrayIndef) => self.value(&schema::TOKENS),
            (Type::Map(rule), Cbor::Map | Cbor::MapIndef) => self.map(rule),
            (Type::Reply, Cbor::Map | Cbor::MapIndef) => self.reply(),
            (Type::Contract, _) => {
                self.closed = true;
                let contract = self.value(&Type::Map(&schema::CONTRACT));
                self.closed = false;
                contract.map_err(DecodeError::in_contract)
            }
            _ => Err(mismatch(expected, found)),
        }
    }

    fn text(&mut self) -> Result<Cow<'a, str>> {
        Ok(match self.cbor.datatype()? {
            Cbor::String => Cow::Borrowed(self.cbor.str()?),
            _ => Cow::Owned(
                self.cbor
                    .str_iter()?
                    .collect::<std::result::Result<_, _>>()?,
            ),
        })
    }

    fn bytes(&mut self) -> Result<Cow<'a, [u8]>> {
        if self.cbor.datatype()? == Cbor::Bytes {
            return Ok(Cow::Borrowed(self.cbor.bytes()?));
        }
        let mut joined = Vec::new();
        for chunk in self.cbor.bytes_iter()? {
            joined.extend_from_slice(chunk?);
        }
        Ok(Cow::Owned(joined))
    }

    /// Steps through a container that has `left` entries, or that ends at a break.
    fn has_next(&mut self, left: &mut Option<u64>) -> Result<bool> {
        match left {
            Some(0) => return Ok(false),
            Some(count) => *count -= 1,
            None if self.cbor.datatype()? == Cbor::Break => {
                self.cbor.set_position(self.cbor.position() + 1);
                return Ok(false);
            }
            None => {}
        }
        self.items_left = (self.items_left.checked_sub(1))
            .ok_or_else(|| DecodeError::new(format_args!("more than {MAX_ITEMS} items")))?;
        Ok(true)
    }

    fn array(&mut self, item: &Type) -> Result<Vec<Value<'a>>> {
        let mut left = self.cbor.array()?;
        let mut items = Vec::with_capacity(left.unwrap_or(0).min(MAX_RESERVED_ITEMS) as usize);
        while self.has_next(&mut left)? {
            let value = self.value(item);
            items.push(value.map_err(|e| e.under(format_args!("[{}]", items.len())))?);
        }
        Ok(items)
    }

    fn map(&mut self, rule: &'static Rule) -> Result<Value<'a>> {
        let mut left = self.cbor.map()?;
        let mut values = Vec::with_capacity(rule.members.len());
        let mut unknown = Vec::new();
        let mut seen = 0u64;
        while self.has_next(&mut left)? {
            let key = self.key()?;
            let known = |key: &str| rule.members.iter().position(|member| member.key == key);
            let Some(index) = key.as_deref().and_then(known) else {
                if self.closed {
                    let key = key.as_deref().unwrap_or("(not text)");
                    return Err(DecodeError::new(format_args!("unknown key {}", quote(key))));
                }
                unknown.extend(key);
                self.skip(MAX_DEPTH)?;
                continue;
            };
            let member = &rule.members[index];
            if seen >> index & 1 == 1 {
                return Err(duplicate(member.key));
            }
            seen |= 1 << index;
            let value = self.value(&member.value);
            values.push((
                index,
                value.map_err(|e| e.under(format_args!(".{}", member.key)))?,
            ));
        }
        unknown.sort_unstable();
        if let Some(pair) = unknown.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(duplicate(&pair[0]));
        }
        check_presence(rule, seen)?;
        Ok(Value::Map(rule, values))
    }

    /// Consumes a key of any type, and returns it if it is text.
    fn key(&mut self) -> Result<Option<Cow<'a, str>>> {
        match self.cbor.datatype()? {
            Cbor::String | Cbor::StringIndef => self.text().map(Some),
            _ => self.skip(MAX_DEPTH).map(|()| None),
        }
    }

    fn reply(&mut self) -> Result<Value<'a>> {
        let start = self.clone();
        self.map(&schema::VERDICT).or_else(|not_verdict| {
            *self = start;
            self.map(&schema::REFUSAL).map_err(|not_refusal| {
                DecodeError::new(format_args!(
                    "neither a verdict (verdict{not_verdict}) nor a refusal (refusal{not_refusal})"
                ))
            })
        })
    }

    /// Skips one item. The library's own `skip` has no depth limit and passes over a stray break.
    fn skip(&mut self, depth_left: usize) -> Result<()> {
        let Some(depth_left) = depth_left.checked_sub(1) else {
            return Err(DecodeError::new(format_args!(
                "nested deeper than {MAX_DEPTH}"
            )));
        };
        let (mut left, items_an_entry) = match self.cbor.datatype()? {
            Cbor::Array | Cbor::ArrayIndef => (self.cbor.array()?, 1),
            Cbor::Map | Cbor::MapIndef => (self.cbor.map()?, 2),
            Cbor::Tag => (self.cbor.tag().map(|_| Some(1))?, 1),
            Cbor::Break => return Err(DecodeError::malformed("a break out of place")),
            _ => return Ok(self.cbor.skip()?),
        };
        while self.has_next(&mut left)? {
            for _ in 0..items_an_entry {
                self.skip(depth_left)?;
            }
        }
        Ok(())
    }
}

fn check_presence(rule: &Rule, seen: u64) -> Result<()> {
    let members = || (rule.members.iter().enumerate()).map(|(i, m)| (m, seen >> i & 1 == 1));
    let together = members().any(|(m, present)| present && m.presence == Presence::Together);
    let needed =
        |presence| presence == Presence::Required || together && presence == Presence::Together;
    match members().find(|(m, present)| !present && needed(m.presence)) {
        Some((m, _)) => Err(DecodeError::new(format_args!("missing {}", quote(m.key)))),
        None => Ok(()),
    }
}

fn is_negative(found: Cbor) -> bool {
    matches!(
        found,
        Cbor::I8 | Cbor::I16 | Cbor::I32 | Cbor::I64 | Cbor::Int
    )
}

/// Escapes and shortens a peer's key, since it ends up in logs.
fn quote(key: &str) -> String {
    format!("{:?}", key.chars().take(40).collect::<String>())
}

fn duplicate(key: &str) -> DecodeError {
    DecodeError::new(format_args!("duplicate key {}", quote(key)))
}

fn mismatch(expected: &Type, found: Cbor) -> DecodeError {
    let expected = match expected {
        Type::Uint(..) | Type::Ladder => "an unsigned integer",
        Type::Int => "an integer",
        Type::Bool => "a bool",
        Type::Text => "text",
        Type::Bytes | Type::Sized(_) => "bytes",
        Type::Array(_) | Type::NonEmpty(_) => "an array",
        Type::Map(_) | Type::Contract | Type::Reply => "a map",
        Type::Prompt => "an array or text",
    };
    match found {
        Cbor::Break | Cbor::Unknown(_) => DecodeError::malformed(format_args!("{found}")),
        _ => DecodeError::new(format_args!("expected {expected}, found {found}")),
    }
}
