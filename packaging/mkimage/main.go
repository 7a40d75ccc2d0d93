// Command mkimage makes an image archive that runs one static program.
//
//	mkimage REF ARCHITECTURE PROGRAM ARCHIVE
package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"deckhand/internal/atomicfile"
	"deckhand/internal/imagefile"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "mkimage:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 4 {
		return errors.New("usage: mkimage REF ARCHITECTURE PROGRAM ARCHIVE")
	}
	ref, architecture, program, output := args[0], args[1], args[2], args[3]
	data, err := os.ReadFile(program)
	if err != nil {
		return err
	}
	var archive bytes.Buffer
	name := filepath.Base(program)
	config := oci.ImageConfig{Entrypoint: []string{"/" + name}, User: "65535:65535"}
	if err := imagefile.Write(&archive, ref, architecture, config, []imagefile.File{{Name: name, Mode: 0o755, Data: data}}); err != nil {
		return err
	}
	return atomicfile.Write(output, archive.Bytes(), 0o644)
}
