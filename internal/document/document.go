// Package document reads YAML and JSON files into Kubernetes API types.
//
// Values mean what they do to kubectl: yes is true and 0644 is octal. Every
// error names the file, the line and the field, and none quotes text that may be
// a secret. The limits are checked before the cost that they bound is paid.
package document

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// The limits on one file. All but maxSeparators apply with its aliases expanded.
const (
	// MaxSize is in bytes.
	MaxSize       = 4 << 20
	maxDepth      = 64
	maxValues     = 200_000
	maxSeparators = 300_000
)

// Read reads at most limit bytes, a whole number of MiB, and refuses more.
func Read(name string, r io.Reader, limit int) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, int64(limit)+1))
	if len(data) > limit {
		return nil, fmt.Errorf("%s: %w of %d MiB; split it", name, ErrTooLarge, limit>>20)
	}
	return data, err
}

// Text returns a file as UTF-8, without its byte order mark.
func Text(name string, data []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	// The decoder replaces what it cannot decode, which would change a password.
	if at := bytes.IndexRune(text, utf8.RuneError); at >= 0 && !utf8.Valid(data) {
		return nil, fmt.Errorf("%s:%d: holds bytes that are not text; save the file as UTF-8, and write binary data in base64", name, 1+bytes.Count(text[:at], []byte("\n")))
	}
	return text, nil
}

// Parse returns the documents of a file, without those that are null. Valid JSON
// goes to a JSON decoder, and anything else to a YAML one.
func Parse(name string, data []byte) ([]Node, error) {
	text, err := Text(name, data)
	if err != nil {
		return nil, err
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, fmt.Errorf("%s: %w", name, ErrEmpty)
	}
	if json.Valid(text) {
		return parseJSON(name, text)
	}
	return parseYAML(name, text)
}

func parseYAML(name string, text []byte) ([]Node, error) {
	if err := checkYAMLCost(name, text); err != nil {
		return nil, err
	}
	var roots []Node
	var total size
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	for {
		var document yaml.Node
		err := decoder.Decode(&document)
		if errors.Is(err, io.EOF) {
			return roots, nil
		} else if err != nil {
			return nil, syntaxError(name, err)
		}
		root := Node{file: name}.at(document.Content[0])
		if err := total.add(root, root.yaml, 0); err != nil {
			return nil, err
		}
		if !root.isNull() {
			roots = append(roots, root)
		}
	}
}

var (
	// ErrEmpty means that a file holds nothing, not even a comment.
	ErrEmpty = errors.New("it is empty")
	// ErrTooLarge means that a file is larger than the limit given to [Read].
	ErrTooLarge = errors.New("larger than the limit")
)

// syntaxError rewrites an error of the YAML parser as FILE:LINE. The parser's
// errors have no type and no fields, so this has to read their text.
func syntaxError(name string, err error) error {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	if strings.HasPrefix(message, "unknown anchor") { // The rest may be a password that begins with *.
		message = "a value begins with * but names no anchor; put it in quotes"
	}
	if located, has := strings.CutPrefix(message, "line "); has {
		return fmt.Errorf("%s:%s; correct the YAML there or just above", name, located)
	}
	return fmt.Errorf("%s:1: %s; correct the YAML", name, message)
}
