package lab

import (
	"regexp"
	"strings"
)

// AwaitWhy returns all that "deckhand why" prints of a pod, or of the node for
// "", once its first line matches a pattern.
func (l *Lab) AwaitWhy(pod, pattern string) (whole string) {
	l.t.Helper()
	defer func() { l.t.Logf("deckhand why %s:\n%s", pod, whole) }()
	l.Until("deckhand why "+pod+" to say "+pattern, func() bool {
		whole, _ = l.Try("deckhand", "why", pod) // It exits with 2 for a pod in trouble.
		first, _, _ := strings.Cut(whole, "\n")
		return regexp.MustCompile(pattern).MatchString(first)
	})
	return whole
}
