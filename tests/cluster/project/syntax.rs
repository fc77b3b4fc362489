//! Collects from one module's syntax tree what the checks need.

use std::collections::BTreeSet;

use syn::{
    Expr, Item, Lit, UseTree,
    buffer::{Cursor, TokenBuffer},
    visit::{self, Visit},
};

#[derive(Default)]
pub struct Summary {
    /// The names of its items.
    pub defined: BTreeSet<String>,
    /// Those in functions too.
    pub uses: Vec<Use>,
    /// Every other path of two or more segments.
    pub paths: BTreeSet<Vec<String>>,
    pub strings: BTreeSet<String>,
    pub calls: Vec<Call>,
    /// Each with its variants.
    pub enums: Vec<(String, Vec<String>)>,
    pub async_code: Vec<String>,
}

/// One leaf of a `use` tree. For a glob, the name and the last segment are `*`.
pub struct Use {
    pub name: String,
    pub path: Vec<String>,
}

pub struct Call {
    /// `Type::function`, `function` or `method`.
    pub function: String,
    /// The arguments that are a string literal, or a variant of an enum of reasons.
    pub constants: Vec<String>,
}

/// [`Call::function`] for `Some((true, ..))` and `Some((false, ..))`.
pub const SOME_WITH_FLAG: &str = "Some((bool, ..))";

impl Summary {
    pub fn of(items: &[Item]) -> Self {
        let mut summary = Self { defined: items.iter().filter_map(name_of).collect(), ..Self::default() };
        items.iter().for_each(|item| summary.visit_item(item));
        summary
    }

    fn add_uses(&mut self, prefix: &[String], tree: &UseTree) {
        let extended =
            |segment: String| if segment == "self" { prefix.to_vec() } else { [prefix, &[segment]].concat() };
        let (path, alias) = match tree {
            UseTree::Path(tree) => return self.add_uses(&extended(tree.ident.to_string()), &tree.tree),
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.add_uses(prefix, tree)),
            UseTree::Name(leaf) => (extended(leaf.ident.to_string()), None),
            UseTree::Rename(leaf) => (extended(leaf.ident.to_string()), Some(leaf.rename.to_string())),
            UseTree::Glob(_) => (extended("*".into()), None),
        };
        self.uses.push(Use { name: alias.or(path.last().cloned()).unwrap_or_default(), path });
    }

    fn add_path(&mut self, path: Vec<String>) {
        if path.len() > 1 {
            self.paths.insert(path);
        }
    }

    fn add_call<'a>(&mut self, function: String, arguments: impl IntoIterator<Item = &'a Expr>) {
        self.calls.push(Call { function, constants: arguments.into_iter().filter_map(constant).collect() });
    }

    /// For macros and attributes, whose insides syn does not parse. Returns the constants at the top level.
    fn scan_tokens(&mut self, mut cursor: Cursor) -> Vec<String> {
        let mut constants = Vec::new();
        loop {
            let (path, after) = path_at(cursor);
            constants.extend(reason_variant(&path));
            cursor = if let Some((inside, _, _, rest)) = after.any_group() {
                let constants = self.scan_tokens(inside);
                self.calls.push(Call { function: function_name(&path), constants });
                rest
            } else if !path.is_empty() {
                after
            } else if let Some((literal, rest)) = cursor.literal() {
                if let Lit::Str(string) = Lit::new(literal) {
                    self.strings.insert(string.value());
                    constants.push(string.value());
                }
                rest
            } else if let Some((_, rest)) = cursor.token_tree() {
                rest
            } else {
                return constants;
            };
            self.add_path(path);
        }
    }
}

impl Visit<'_> for Summary {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_uses(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_path(segments(path));
        visit::visit_path(self, path);
    }

    /// `pub(in crate::a)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    /// Leaves out doc comments.
    fn visit_attribute(&mut self, attribute: &syn::Attribute) {
        if let syn::Meta::List(list) = &attribute.meta {
            self.scan_tokens(TokenBuffer::new2(list.tokens.clone()).begin());
        }
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan_tokens(TokenBuffer::new2(call.tokens.clone()).begin());
    }

    fn visit_lit_str(&mut self, string: &syn::LitStr) {
        self.strings.insert(string.value());
    }

    fn visit_item_enum(&mut self, item: &syn::ItemEnum) {
        let variants = item.variants.iter().map(|variant| variant.ident.to_string());
        self.enums.push((item.ident.to_string(), variants.collect()));
        visit::visit_item_enum(self, item);
    }

    fn visit_signature(&mut self, signature: &syn::Signature) {
        self.async_code.extend(signature.asyncness.as_ref().map(|_| format!("async fn {}", signature.ident)));
        visit::visit_signature(self, signature);
    }

    fn visit_expr_async(&mut self, block: &syn::ExprAsync) {
        self.async_code.push("an async block".into());
        visit::visit_expr_async(self, block);
    }

    fn visit_expr_call(&mut self, call: &syn::ExprCall) {
        let is_flag = |value: &Expr| matches!(value, Expr::Lit(syn::ExprLit { lit: Lit::Bool(_), .. }));
        match (&*call.func, call.args.first()) {
            (Expr::Path(function), Some(Expr::Tuple(tuple)))
                if function.path.is_ident("Some") && tuple.elems.first().is_some_and(is_flag) =>
            {
                self.add_call(SOME_WITH_FLAG.into(), &tuple.elems)
            }
            (Expr::Path(function), _) => self.add_call(function_name(&segments(&function.path)), &call.args),
            _ => {}
        }
        visit::visit_expr_call(self, call);
    }

    fn visit_expr_method_call(&mut self, call: &syn::ExprMethodCall) {
        self.add_call(call.method.to_string(), &call.args);
        visit::visit_expr_method_call(self, call);
    }
}

fn name_of(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

fn segments(path: &syn::Path) -> Vec<String> {
    // `::http` is another crate, whatever modules we have.
    let root = path.leading_colon.as_ref().map(|_| String::new());
    root.into_iter().chain(path.segments.iter().map(|segment| segment.ident.to_string())).collect()
}

/// The path that starts here, which may be empty, and what follows it.
fn path_at(cursor: Cursor) -> (Vec<String>, Cursor) {
    fn after_colon(cursor: Cursor) -> Option<Cursor> {
        cursor.punct().filter(|(mark, _)| mark.as_char() == ':').map(|(_, rest)| rest)
    }
    let (mut path, mut end, mut next) = (Vec::new(), cursor, cursor.ident());
    while let Some((segment, rest)) = next {
        path.push(segment.to_string());
        (end, next) = (rest, after_colon(rest).and_then(after_colon).and_then(Cursor::ident));
    }
    (path, end)
}

fn function_name(path: &[String]) -> String {
    path[path.len().saturating_sub(2)..].join("::")
}

fn reason_variant(path: &[String]) -> Option<String> {
    match path {
        [.., kind, variant] if kind.ends_with("Reason") => Some(variant.clone()),
        _ => None,
    }
}

fn constant(argument: &Expr) -> Option<String> {
    match argument {
        Expr::Lit(syn::ExprLit { lit: Lit::Str(string), .. }) => Some(string.value()),
        Expr::Path(value) => reason_variant(&segments(&value.path)),
        // Such as `.as_str()` and `.into()`.
        Expr::MethodCall(call) => constant(&call.receiver),
        Expr::Reference(reference) => constant(&reference.expr),
        _ => None,
    }
}
