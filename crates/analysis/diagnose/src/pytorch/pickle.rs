//! Reads a pickle of plain data, in protocols 2 to 5. One that names anything to import is refused.
//!
//! `serde-pickle` cannot do this: it fails on a shared dictionary with shared keys, which is how
//! PyTorch writes every frame.

use std::cell::Cell;

use rustc_hash::FxHashMap;
use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor};

/// Shared values let a small file stand for a huge one. None may unfold to more bytes than this.
const MAX_UNFOLDED: usize = 1 << 30;
/// What a value counts as, beside its text.
const VALUE_BYTES: usize = 32;

/// A value, which holds others by their index.
#[derive(Debug)]
enum Node<'a> {
    /// `None`, or a value of no use to us, such as a float.
    Nothing,
    Integer(i64),
    Text(&'a [u8]),
    /// A list or a tuple.
    Items(Vec<usize>),
    /// Keys and values in turn.
    Pairs(Vec<usize>),
}

#[derive(Debug, Default)]
struct Machine<'a> {
    input: &'a [u8],
    nodes: Vec<Node<'a>>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: FxHashMap<usize, usize>,
}

pub(super) fn read<T: DeserializeOwned>(input: &[u8]) -> Result<T, Error> {
    let mut machine = Machine {
        input,
        ..Machine::default()
    };
    let at = loop {
        let cut = || Error::custom("it is cut short or damaged");
        match machine.take(1).ok_or_else(cut)?[0] {
            b'.' => break machine.stack.pop().ok_or_else(cut)?,
            b'c' | b'i' | 0x82..=0x84 | 0x93 => {
                return Err(Error::custom("it names code to run, and only data is read"));
            }
            opcode => machine.step(opcode).ok_or_else(cut)?,
        }
    };
    let (nodes, room) = (&machine.nodes, &Cell::new(MAX_UNFOLDED));
    T::deserialize(Value { nodes, room, at })
}

impl<'a> Machine<'a> {
    /// The opcodes are named as in Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Option<()> {
        let node = match opcode {
            // PROTO, FRAME
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            // MARK
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' => return self.number(1).and_then(|key| self.remember(key)),
            b'r' => return self.number(4).and_then(|key| self.remember(key)),
            0x94 => return self.remember(self.memo.len()),
            // BINGET, LONG_BINGET
            b'h' => return self.recall(1),
            b'j' => return self.recall(4),
            // APPEND, SETITEM, and APPENDS and SETITEMS
            b'a' => return self.last(1).and_then(|items| self.extend(items)),
            b's' => return self.last(2).and_then(|items| self.extend(items)),
            b'e' | b'u' => return self.marked().and_then(|items| self.extend(items)),

            // NONE, NEWTRUE, NEWFALSE, BINFLOAT
            b'N' | 0x88 | 0x89 => Node::Nothing,
            b'G' => self.take(8).map(|_| Node::Nothing)?,
            // BININT1, BININT2, BININT, LONG1
            b'K' => Node::Integer(self.number(1)? as i64),
            b'M' => Node::Integer(self.number(2)? as i64),
            b'J' => signed(self.take(4)?),
            0x8a => signed(self.counted(1)?),
            // SHORT_BINUNICODE and SHORT_BINBYTES, BINUNICODE and BINBYTES
            0x8c | b'C' => Node::Text(self.counted(1)?),
            b'X' | b'B' => Node::Text(self.counted(4)?),
            // EMPTY_DICT, EMPTY_LIST and EMPTY_TUPLE, TUPLE1 to TUPLE3, TUPLE
            b'}' => Node::Pairs(Vec::new()),
            b']' | b')' => Node::Items(Vec::new()),
            0x85..=0x87 => Node::Items(self.last(usize::from(opcode - 0x84))?),
            b't' => Node::Items(self.marked()?),
            _ => return None,
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(node);
        Some(())
    }

    fn take(&mut self, bytes: usize) -> Option<&'a [u8]> {
        self.input.split_off(..bytes)
    }

    fn number(&mut self, bytes: usize) -> Option<usize> {
        let digits = self.take(bytes)?.iter().rev();
        Some(digits.fold(0, |number, &digit| number << 8 | usize::from(digit)))
    }

    /// Takes a length of this many bytes, and then that many more.
    fn counted(&mut self, bytes: usize) -> Option<&'a [u8]> {
        self.number(bytes).and_then(|len| self.take(len))
    }

    fn remember(&mut self, key: usize) -> Option<()> {
        self.memo.insert(key, *self.stack.last()?);
        Some(())
    }

    fn recall(&mut self, bytes: usize) -> Option<()> {
        let key = self.number(bytes)?;
        self.stack.push(*self.memo.get(&key)?);
        Some(())
    }

    fn last(&mut self, count: usize) -> Option<Vec<usize>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn marked(&mut self) -> Option<Vec<usize>> {
        let mark = self.marks.pop()?;
        self.last(self.stack.len().checked_sub(mark)?)
    }

    fn extend(&mut self, more: Vec<usize>) -> Option<()> {
        let (Node::Items(held) | Node::Pairs(held)) = &mut self.nodes[*self.stack.last()?] else {
            return None;
        };
        held.extend(more);
        Some(())
    }
}

/// A little-endian number in two's complement.
fn signed(bytes: &[u8]) -> Node<'static> {
    let is_negative = bytes.last().is_some_and(|top| top.cast_signed() < 0);
    let mut word = [if is_negative { 0xff } else { 0 }; 8];
    match word.get_mut(..bytes.len()) {
        Some(low) => low.copy_from_slice(bytes),
        None => return Node::Nothing,
    }
    Node::Integer(i64::from_le_bytes(word))
}

/// A node as serde reads it. What is ignored is not entered, so a cycle is followed no deeper than the
/// type that is read.
#[derive(Debug, Clone, Copy)]
struct Value<'a> {
    nodes: &'a [Node<'a>],
    room: &'a Cell<usize>,
    at: usize,
}

impl Value<'_> {
    fn spend(self, bytes: usize) -> Result<(), Error> {
        let left = self.room.get().checked_sub(VALUE_BYTES + bytes);
        let left = left.ok_or_else(|| Error::custom("it unfolds to more than 1 GiB"))?;
        self.room.set(left);
        Ok(())
    }
}

impl<'de> Deserializer<'de> for Value<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let value = |&at: &usize| Self { at, ..self };
        self.spend(0)?;
        match &self.nodes[self.at] {
            Node::Nothing => visitor.visit_unit(),
            Node::Integer(number) => visitor.visit_i64(*number),
            Node::Text(text) => {
                self.spend(text.len())?;
                visitor.visit_str(&String::from_utf8_lossy(text))
            }
            Node::Items(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().map(value))),
            Node::Pairs(pairs) => {
                let pairs = pairs.as_chunks().0.iter();
                let pairs = pairs.map(|[key, item]| (value(key), value(item)));
                visitor.visit_map(MapDeserializer::new(pairs))
            }
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier
    }
}

impl IntoDeserializer<'_, Error> for Value<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_sign() {
        let pickle = b"\x80\x02](K\xffM\x00\x01J\xfe\xff\xff\xff\x8a\x05\x00\x00\x00\x00\x01e.";
        assert_eq!(read::<Vec<i64>>(pickle).unwrap(), [255, 256, -2, 1 << 32]);
    }

    #[test]
    fn a_list_that_holds_itself_ends_in_an_error() {
        assert!(read::<Vec<Vec<String>>>(b"\x80\x02]q\x00h\x00a.").is_err());
    }

    #[test]
    fn damage_never_panics() {
        let whole = b"\x80\x04}\x94(\x8c\x01a](K\x01\x85\x94h\x01eX\x01\0\0\0b]\x8a\x01\x05\x85au.";
        type Lists = std::collections::BTreeMap<String, Vec<Vec<u8>>>;
        assert_eq!(read::<Lists>(whole).unwrap()["a"], [[1], [1]]);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut damaged = *whole;
            for _ in 0..2 {
                damaged[random.usize(..whole.len())] = whole[random.usize(..whole.len())];
            }
            let _ = read::<Lists>(&damaged);
        }
    }
}
