// Package attndv1 holds the messages and the service of attnd.v1.
//
// scripts/generate-stubs wrote it from proto files whose SHA-256 digest is
// d77af15d3df154037ae2b1954220330cf1b3b9ea66e3c91fe44179f52e6074b7.
package attndv1
