// Package certs obtains, rotates and reloads the node's certificates: the client
// certificate for the API server, the serving certificate, and the client CA. Its
// counterparts in the kubelet are the certificate managers and TLS bootstrap.
//
// Files have the kubelet's names and layout, so either program can take over
// from the other. Constructors only read files, and start-up never waits for a
// certificate: only the requests and handshakes that need one do.
package certs

import (
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"
	"time"

	"deckhand/internal/atomicfile"
)

// A store keeps certificates, each with its key, in files named by the time they
// were stored. A link names the one in use.
type store struct{ dir, prefix string }

func (s store) currentPath() string { return filepath.Join(s.dir, s.prefix+"-current.pem") }

func (s store) load() (*tls.Certificate, error) {
	data, err := os.ReadFile(s.currentPath())
	if err != nil {
		return nil, err
	}
	return parsePair(data, data)
}

func parsePair(certificate, key []byte) (*tls.Certificate, error) {
	pair, err := tls.X509KeyPair(certificate, key)
	if err != nil {
		return nil, err
	}
	return &pair, nil
}

// save stores a pair and moves the link to it. A crash leaves the old or the new.
func (s store) save(certificate, key []byte) error {
	if err := os.MkdirAll(s.dir, 0o755); err != nil {
		return err
	}
	path := filepath.Join(s.dir, s.prefix+"-"+time.Now().Format("2006-01-02-15-04-05")+".pem")
	if err := atomicfile.Write(path, append(append(append([]byte{}, certificate...), '\n'), key...), 0o600); err != nil {
		return err
	}
	err := atomicfile.Symlink(path, s.currentPath())
	if target, _ := os.Readlink(s.currentPath()); target != path { // Else each attempt would leave a file.
		return errors.Join(err, os.Remove(path))
	}
	return err
}

// usable reports whether a certificate exists and has not expired. One that is
// not valid yet counts: it is this machine's clock that is behind.
func usable(certificate *tls.Certificate) bool {
	return certificate != nil && time.Now().Before(certificate.Leaf.NotAfter)
}
