{
 "version": 1,
 "signatures": [
  {
   "key": "96d22ae74a9f6a1b3fc936c5c75f0744766e3d8c452e0114457478cdbc20b961",
   "signature": "aa49e67aeb3bcfcd3cc20e32ac366934fd706aa70c8a2c8d601e255da5d174b320b43c8b026fd9620b0d7917131baec2f97184c611b4b80de00c54cdd2d2a30b"
  }
 ]
}
