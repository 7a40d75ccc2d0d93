// Package expand substitutes $(VAR) references as the Pod API defines them.
package expand

import "strings"

// String replaces each $(NAME) that lookup knows, and each $$ with $. All else
// stays as written, and substituted text is not expanded again.
func String(s string, lookup func(name string) (string, bool)) string {
	var out strings.Builder
	for {
		before, rest, found := strings.Cut(s, "$")
		out.WriteString(before)
		if !found {
			return out.String()
		}
		inner, opens := strings.CutPrefix(rest, "(")
		name, after, closes := strings.Cut(inner, ")")
		if !opens || !closes {
			out.WriteByte('$')
			s = strings.TrimPrefix(rest, "$")
			continue
		}
		value, known := lookup(name)
		if !known {
			value = "$(" + name + ")"
		}
		out.WriteString(value)
		s = after
	}
}

// All expands each word. It keeps nil as nil: an absent command is not an empty one.
func All(words []string, lookup func(name string) (string, bool)) []string {
	var out []string
	for _, word := range words {
		out = append(out, String(word, lookup))
	}
	return out
}
