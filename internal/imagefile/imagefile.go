// Package imagefile writes container images of one layer as archives that a
// runtime can import, so that no registry and no image builder is needed.
package imagefile

import (
	"archive/tar"
	"bytes"
	_ "crypto/sha256" // for digest
	"encoding/json"
	"io"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// A File is one file of an archive.
type File struct {
	Name string
	Mode int64
	Data []byte
}

// Write writes an image in the format of "docker save". Equal input gives equal bytes.
func Write(out io.Writer, ref, architecture string, config oci.ImageConfig, files []File) error {
	var layer bytes.Buffer
	if err := writeTar(&layer, files); err != nil {
		return err
	}
	image, err := json.Marshal(oci.Image{
		Platform: oci.Platform{OS: "linux", Architecture: architecture}, Config: config,
		RootFS: oci.RootFS{Type: "layers", DiffIDs: []digest.Digest{digest.FromBytes(layer.Bytes())}},
	})
	if err != nil {
		return err
	}
	manifest, err := json.Marshal([]struct {
		Config           string
		RepoTags, Layers []string
	}{{"config.json", []string{ref}, []string{"layer.tar"}}})
	if err != nil {
		return err
	}
	return writeTar(out, []File{{"layer.tar", 0o644, layer.Bytes()}, {"config.json", 0o644, image}, {"manifest.json", 0o644, manifest}})
}

func writeTar(out io.Writer, files []File) error {
	archive := tar.NewWriter(out)
	for _, file := range files {
		if err := archive.WriteHeader(&tar.Header{Name: file.Name, Mode: file.Mode, Size: int64(len(file.Data))}); err != nil {
			return err
		}
		if _, err := archive.Write(file.Data); err != nil {
			return err
		}
	}
	return archive.Close()
}
