package cli

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"text/tabwriter"
	"unicode"

	"golang.org/x/term"
)

// plain removes what a terminal would act on: escape sequences, control
// characters but for tab and newline, and overrides of the writing direction.
func plain(text string) string {
	if strings.Contains(text, "\x1b") {
		text = regexp.MustCompile(`\x1b(\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(\x07|\x1b\\))`).ReplaceAllString(text, "")
	}
	return strings.Map(func(r rune) rune {
		if r != '\n' && r != '\t' && (unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r)) {
			return -1
		}
		return r
	}, text)
}

// A page is a command's output. All its text is made plain, since most of it
// comes from pods.
type page struct {
	bytes.Buffer
	colour, wide bool
}

type tone string

const (
	normal  tone = ""
	heading tone = "1"
	bad     tone = "1;31"
	good    tone = "1;32"
	doubt   tone = "1;33"
)

func isTerminal(out io.Writer) bool {
	file, is := out.(*os.File)
	return is && term.IsTerminal(int(file.Fd()))
}

func newPage(out io.Writer, wide bool) *page {
	return &page{colour: isTerminal(out) && os.Getenv("NO_COLOR") == "", wide: wide}
}

func (p *page) line(t tone, format string, args ...any) {
	text := plain(fmt.Sprintf(format, args...))
	if p.colour && t != normal {
		text = "\x1b[" + string(t) + "m" + text + "\x1b[0m"
	}
	p.WriteString(text + "\n")
}

// section prints indented lines under a heading, unless there are none.
func (p *page) section(title string, lines ...string) {
	if text := strings.Join(lines, "\n"); text != "" {
		p.line(heading, "\n%s", title)
		p.line(normal, "  %s", strings.ReplaceAll(text, "\n", "\n  "))
	}
}

// A column is shown only if its heading is not empty.
func columnIf(shown bool, title string) string {
	if shown {
		return title
	}
	return ""
}

func (p *page) table(titles []string, rows [][]string) {
	var aligned bytes.Buffer
	columns := tabwriter.NewWriter(&aligned, 0, 0, 3, ' ', 0)
	for _, row := range append([][]string{titles}, rows...) {
		var cells []string
		for i, cell := range row {
			if titles[i] != "" {
				cells = append(cells, cmp.Or(strings.Join(strings.Fields(plain(cell)), " "), "-"))
			}
		}
		_, _ = fmt.Fprintln(columns, strings.Join(cells, "\t"))
	}
	_ = columns.Flush() // A buffer takes everything.
	p.Write(aligned.Bytes())
}
