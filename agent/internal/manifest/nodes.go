package manifest

import (
	"encoding/json"
	"regexp"
	"strconv"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
)

// Limits on a manifest with its aliases expanded.
const (
	maxDepth = 64
	maxNodes = 200_000
)

// measure refuses a document that would grow past the limits, before anything
// expands it. An alias that contains itself is caught as too deep.
func (p *parser) measure(node *yamlv3.Node, depth int) error {
	p.nodes, p.bytes = p.nodes+1, p.bytes+len(node.Value)
	switch {
	case depth > maxDepth:
		return p.at(node, "nested more than %d levels deep; flatten it", maxDepth)
	case p.nodes > maxNodes || p.bytes > MaxSize:
		return p.at(node, "more than %d values or %d MiB with its aliases expanded; split it, or use fewer aliases", maxNodes, MaxSize>>20)
	case node.Kind == yamlv3.AliasNode:
		return p.measure(node.Alias, depth+1)
	}
	node.HeadComment, node.LineComment, node.FootComment = "", "", ""
	keys := map[string]bool{}
	for i, child := range node.Content {
		if node.Kind == yamlv3.MappingNode && i%2 == 0 {
			if keys[child.Value] && child.Tag != "!!merge" {
				p.warn(child, "%q is given twice, and only the last counts", child.Value)
			}
			keys[child.Value] = true
		}
		if err := p.measure(child, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// Peek returns the value at a path in a file's first document, and its line or
// the nearest. It returns line 1 for a file that does not parse.
func Peek(data []byte, path string) (value string, line int) {
	var document yamlv3.Node
	if yamlv3.Unmarshal(data, &document) != nil || len(document.Content) == 0 {
		return "", 1
	}
	node := locate(document.Content[0], path)
	return node.Value, node.Line
}

// locate returns the node at a path such as spec.containers[0].name, or the
// nearest that exists. Where the path gives no index, the first match counts.
func locate(node *yamlv3.Node, path string) *yamlv3.Node {
	found, _ := descend(node, strings.FieldsFunc(path, func(r rune) bool { return r == '.' || r == '[' || r == ']' }))
	return found
}

func descend(node *yamlv3.Node, path []string) (nearest *yamlv3.Node, exact bool) {
	if len(path) == 0 {
		return node, true
	}
	index, err := strconv.Atoi(path[0])
	for i, child := range node.Content {
		switch {
		case node.Kind == yamlv3.MappingNode && i%2 == 0 && child.Value == path[0]:
			return descend(node.Content[i+1], path[1:])
		case node.Kind == yamlv3.SequenceNode && err == nil && i == index:
			return descend(child, path[1:])
		case node.Kind == yamlv3.SequenceNode && err != nil:
			if found, exact := descend(child, path); exact {
				return found, true
			}
		}
	}
	return node, false
}

// withYAMLEscapes rewrites the two escapes of JSON that the YAML parser lacks:
// \/, and a pair of surrogates.
func withYAMLEscapes(text []byte) []byte {
	if !json.Valid(text) {
		return text
	}
	escapes := regexp.MustCompile(`(?i)\\\\|\\/|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}`)
	return escapes.ReplaceAllFunc(text, func(escape []byte) []byte {
		var character string
		if string(escape) == `\\` || json.Unmarshal([]byte(`"`+string(escape)+`"`), &character) != nil {
			return escape
		}
		return []byte(character)
	})
}
